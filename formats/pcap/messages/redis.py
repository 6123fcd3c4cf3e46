"""Redis: a request for each command, in RESP 2 or 3. Only the command's name is kept."""

import re

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap.messages._conversation import Conversation, Piece
from tracekit.formats.pcap.messages._resp import Values
from tracekit.formats.pcap.messages.conversation import CLIENT, Opening, Protocol
from tracekit.formats.pcap.messages.databases import Database, in_capitals, never
from tracekit.formats.pcap.messages.segments import Starts

_COMMAND = re.compile(rb"\*\d+\r\n\$\d+\r\n([A-Za-z][A-Za-z._-]{1,31})\r")
_INLINE = re.compile(rb"([A-Za-z]{2,20})[ \r\n]")
_REPLY_MODE = re.compile(rb"\*3\r\n\$6\r\nCLIENT\r\n\$5\r\nREPLY\r\n\$\d\r\n([A-Z]+)\r", re.I)
# A reply can look just like a command, so a connection is recognised by one of these.
_COMMON_NAMES = (
    "APPEND AUTH BLMOVE BLPOP BRPOP BRPOPLPUSH BZPOPMIN CLIENT CLUSTER COMMAND CONFIG DBSIZE DECR "
    "DECRBY DEL ECHO EVAL EVALSHA EXEC EXISTS EXPIRE FCALL FLUSHALL FLUSHDB GET GETDEL GETEX "
    "GETSET HDEL HELLO HEXISTS HGET HGETALL HINCRBY HMGET HMSET HSCAN HSET INCR INCRBY INFO KEYS "
    "LINDEX LLEN LMOVE LPOP LPUSH LRANGE LREM LTRIM MGET MONITOR MSET MULTI PEXPIRE PFADD PING "
    "PSETEX PSUBSCRIBE PSYNC PTTL PUBLISH QUIT RPOP RPUSH SADD SCAN SCARD SCRIPT SELECT SET SETEX "
    "SETNX SISMEMBER SMEMBERS SPOP SREM SUBSCRIBE TIME TTL TYPE UNLINK WATCH XACK XADD XRANGE "
    "XREAD XREADGROUP ZADD ZCARD ZINCRBY ZRANGE ZRANGEBYSCORE ZREM ZREVRANGE ZSCORE"
)
_COMMON = frozenset(_COMMON_NAMES.split())
# A script can put any text in an error, so only Redis's own codes are kept.
_ERROR = re.compile(
    rb"(?:-|!\d+\r\n)(ERR|WRONGTYPE|MOVED|ASK|TRYAGAIN|CROSSSLOT|CLUSTERDOWN|NOAUTH|WRONGPASS"
    rb"|NOPERM|NOPROTO|NOSCRIPT|BUSY|BUSYKEY|BUSYGROUP|NOGROUP|LOADING|READONLY|OOM|MISCONF"
    rb"|EXECABORT|MASTERDOWN|NOREPLICAS|NOTBUSY|UNBLOCKED|UNKILLABLE|DENIED)[ \r]"
)
_SUBSCRIBE = {"SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE"}
# After their reply the server only pushes. RESP 3 marks pushes, so there a subscriber goes on.
_ENDS_REQUESTS = {*_SUBSCRIBE, "MONITOR", "SYNC", "PSYNC"}
_ANSWERED_BY_PUSH = {
    f"{kind}{verb}" for kind in ("", "P", "S") for verb in ("SUBSCRIBE", "UNSUBSCRIBE")
}
_PUSHED_ANSWER = re.compile(rb">3\r\n\$\d+\r\n([a-z]+)\r")


class Redis(Database):
    """A command fails with an error reply."""

    application = "Redis"

    def __init__(self, conversation: Conversation) -> None:
        self._commands = Values(self._on_command, self.on_lost_request, _is_command, True)
        self._replies = Values(self._on_reply, self.on_lost_reply, never, False)
        super().__init__(conversation, self._commands, self._replies)
        # How many of the next commands get no reply, by CLIENT REPLY.
        self._muted = 0

    def on_lost_request(self, piece: Piece) -> None:
        if self._commands.start and _COMMAND.match(self._commands.head):
            self._on_command(self._commands.head, piece)
        super().on_lost_request(piece)

    def on_lost_reply(self, piece: Piece) -> None:
        super().on_lost_reply(piece)
        is_begun = self._replies.start and not self._replies.head.isspace()
        if is_begun and self.waiting and self.waiting[0].reply_frame:
            self._judge(self._replies.head)

    def _on_command(self, head: bytes, piece: Piece) -> None:
        command: str | None
        if found := _COMMAND.match(head):
            command = in_capitals(found[1])
        elif head.startswith((b"\r", b"\n", b"*0\r")):
            return
        else:
            # A line that someone typed may be anything, such as a password.
            found = _INLINE.match(head)
            command = in_capitals(found[1]) if found and in_capitals(found[1]) in _COMMON else None
        if command == "CLIENT" and (mode := _REPLY_MODE.match(head)):
            self._muted = {b"OFF": 1 << 62, b"SKIP": max(self._muted, 2)}.get(mode[1].upper(), 0)
        if not self._muted:
            self.ask(command, piece)
            return
        self._muted -= 1
        request = self.begin(command, piece)
        request.expects_reply = False
        self.report(request)

    def _on_reply(self, head: bytes, piece: Piece) -> None:
        is_push = head.startswith(b">")
        if is_push and not self._is_answer(head):
            self._replies.start = None
        elif request := self.answered(piece):
            self._judge(head)
            self.finish(piece)
            if request.method in _ENDS_REQUESTS and not (is_push or request.error):
                self.conversation.missed_replies = True
                self.hand_over()
        else:
            self.pass_stray_reply()

    def _is_answer(self, push: bytes) -> bool:
        command = self.waiting[0].method if self.waiting else None
        found = _PUSHED_ANSWER.match(push) if command in _ANSWERED_BY_PUSH else None
        return bool(found and in_capitals(found[1]) == command)

    def _judge(self, head: bytes) -> None:
        request = self.waiting[0]
        request.error = head[:1] in (b"-", b"!")
        if request.error and (code := _ERROR.match(head)):
            request.status = code[1].decode()


def _is_command(piece: Piece) -> bool:
    found = _COMMAND.match(piece.data)
    return bool(found and in_capitals(found[1]) in _COMMON)


def _may_open(starts: Starts) -> Mask:
    found: Mask = (starts.bytes[0] == ord("*")) & starts.byte_in(1, b"123456789")
    return found


def _sender(opening: Opening) -> int | None:
    return CLIENT if opening.is_client and _is_command(opening.piece) else None


PROTOCOL: Protocol = Protocol(_may_open, _sender, Redis)
