"""Who is calling, by certificate and metadata."""

import hmac
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction

from grpc.aio import ServicerContext

from fssl_common.wire.channels import CLIENT_HEADER, TOKEN_HEADER
from fssl_common.wire.tls import Holder, holder_of
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.rounds.members import Members

MAX_CALLS_PER_CLIENT = 4


@dataclass(frozen=True)
class Caller:
    client: str
    token: str


def _claim(context: ServicerContext) -> Caller:
    metadata = dict(tuple(context.invocation_metadata() or ()))
    return Caller(metadata.get(CLIENT_HEADER, ""), metadata.get(TOKEN_HEADER, ""))


class Gate:
    def __init__(self, members: Members, operator_token: str | None) -> None:
        """`operator_token` is None under TLS, where certificates say who is who."""
        self._members, self._operator_token = members, operator_token
        self._calls: dict[str, Fraction] = defaultdict(Fraction)

    def holder(self, context: ServicerContext) -> Holder | None:
        """Checked on every call, so that barring an id also cuts a link that is already open."""
        if self._operator_token is not None:
            return None
        holder = holder_of(context.auth_context()["x509_pem_cert"][0])
        if holder.name in self._members.barred:
            raise Refusal(Cause.FORBIDDEN, f"{holder.name} is barred")
        claimed = _claim(context).client
        if claimed and holder != Holder(claimed, "client"):
            raise Refusal(Cause.FORBIDDEN, f"the certificate is for the {holder.role} {holder.name}")
        return holder

    def is_operator(self, context: ServicerContext, token: str) -> bool:
        if holder := self.holder(context):
            return holder.role == "operator"
        return bool(token) and hmac.compare_digest(token.encode(), (self._operator_token or "").encode())

    def caller(self, context: ServicerContext) -> Caller:
        """The id that the call claims, once its certificate agrees. The token is not yet checked."""
        self.holder(context)
        return _claim(context)

    @contextmanager
    def member(self, context: ServicerContext, lanes: int = 1) -> Iterator[Caller]:
        """The limit is each client's own: under a shared one, a single client could starve the rest."""
        caller = self.caller(context)
        self._members.hear_from(caller.client, caller.token)
        if self._calls[caller.client] + (share := Fraction(1, lanes)) > MAX_CALLS_PER_CLIENT:
            raise Refusal(Cause.BUSY, f"a client may have {MAX_CALLS_PER_CLIENT} calls in flight")
        self._calls[caller.client] += share
        try:
            yield caller
        finally:
            self._calls[caller.client] -= share
            if not self._calls[caller.client]:
                del self._calls[caller.client]
