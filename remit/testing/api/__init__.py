"""A loopback stand-in for the Messages API, to test against the real SDKs without a key or a network."""

from remit.testing.api.replies import Answer, Fault
from remit.testing.api.rules import InvalidRequest, check_request
from remit.testing.api.server import ApiRequest, ApiStandIn

__all__ = ["Answer", "ApiRequest", "ApiStandIn", "Fault", "InvalidRequest", "check_request"]
