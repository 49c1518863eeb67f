"""A loopback stand-in for the Messages API, to test against the real SDKs without a key or a network."""

from remit.testing.api.replies import ApiFault, ApiReply
from remit.testing.api.rules import InvalidRequest, check_request
from remit.testing.api.server import ApiRequest, ApiStandIn

__all__ = ["ApiFault", "ApiReply", "ApiRequest", "ApiStandIn", "InvalidRequest", "check_request"]
