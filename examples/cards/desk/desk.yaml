type: peers
description: A shop's support desk.
peers: [triage, billing, refunds, technical]
allowed_handoffs:
  triage: [billing, refunds, technical]
  billing: [refunds, technical]
  technical: [billing, refunds]
  refunds: [triage]
max_handoff_depth: 4
