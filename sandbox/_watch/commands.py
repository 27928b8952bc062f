"""What a command line or a database's command will do, as far as its words tell."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import PurePath

MAIL_AND_WEB = re.compile(
    r"curl|wget|https?|xh|sendmail|mailx?|mutt|msmtp|swaks|gh|glab|aws|gcloud|gsutil|az|twine"
    r"|git (push|send-email)|hg push|svn commit|(npm|pnpm|yarn|cargo|uv|poetry) publish"
)
NETWORK = re.compile(
    MAIL_AND_WEB.pattern + r"|ssh|scp|sftp|ftp|nc|ncat|netcat|socat|telnet|rclone|rsync remote"
    r"|docker|podman|kubectl|helm|terraform|psql|mysql|mongosh|redis-cli|lpr?"
)

_SHELLS = {"sh", "bash", "dash", "zsh"}
_BEFORE_A_PROGRAM = re.compile(
    r"\w+=.*|-.*|[\d.]+[smh]?|[{!]|if|then|else|elif|do|while|until"
    r"|env|sudo|exec|command|time|timeout|nice|nohup|xargs",
    re.DOTALL,
)
_BETWEEN = ";&|()`\n"
_SEARCHES = {"grep", "rg", "ls", "tree", "cat", "head", "tail", "wc", "diff", "du", "stat"}
_VERBS = {"git", "hg", "svn", "npm", "pnpm", "yarn", "cargo", "uv", "poetry"}

_NOT_CODE = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'|"[^"]*"|`[^`]*`|\bfor\s+(?:no\s+key\s+)?update\b""",
    re.DOTALL,
)
_ASKS = re.compile(r"[\s(]*(?:select|with|values|table|explain|declare|copy\b.*\bto\s+stdout)\b")
_CHANGES = re.compile(r"\b(?:insert|update|delete|into|nextval|setval|pg_notify)\b")
_HARMLESS = re.compile(
    r"\s*(?:\Z|(?:begin|start|commit|end|rollback|savepoint|release|set|reset|show|pragma|fetch|move"
    r"|close|listen|unlisten|discard|deallocate|lock|attach|detach|analyze"
    r"|create\s+(?:temp|temporary|[\w\s]*?\bif\s+not\s+exists))\b)"
)
_MAY_SET = re.compile("set|use|pragma", re.IGNORECASE)
_SETS = re.compile(
    r"\s*(?:set\s+(?!local\b|transaction\b|constraints\b)|reset\s+(?!all\b)|use\b|pragma\b.*="
    r"|pragma\b.*\(\s*(?:on|off|true|false|yes|no|0|1)\s*\)"
    r"|select\b.*\bset_config\s*\(.*\bfalse\b)"
)
_CALL = re.compile(r"(\bas\s+|::\s*)?\b([a-z_][\w$]*+)\s*\((?=([\w\s,]*\)\s*as\s*\()?)")
# The words that may stand before a bracket, and then the functions that SQL databases come with.
_BUILT_IN = re.compile(
    r"all|and|any|array|as|between|by|case|copy|cube|distinct|else|escape|except|exists|explain"
    r"|filter|for|from|group|having|i?like|in|intersect|is|join|lateral|limit|materialized|not"
    r"|offset|on|or|over|rollup|row|select|sets|some|then|to|union|using|values|varying|when"
    r"|where|with|zone|against|abs|age|a?cos|a?sin|a?tan2?|avg|bool_and|bool_or|[blr]?trim"
    r"|cardinality|cast|ceil|ceiling|(?:var)?char|chr|coalesce|concat\w*|convert|corr|count"
    r"|cume_dist|curdate|current_\w+|database|date|datediff|day|decimal|decode"
    r"|(?:dense_|percent_)?rank|div|encode|every|exp|extract|(?:first|last|nth)_value|floor"
    r"|format|format_type|generate_series|greatest|grouping|group_concat|if|ifnull|initcap|instr"
    r"|interval|lag|lead|least|left|(?:bit_|char_|octet_)?length|ln|locate|log|log10|lower"
    r"|[lr]pad|match|max|md5|min|mod|mode|month|now|ntile|nullif|numeric|overlay|position|pow"
    r"|power|rand|random|repeat|replace|reverse|right|round|row_number|row_to_json|set_config"
    r"|sha256|sign|similarity|split_part|sqrt|starts_with|stddev|strpos|substr|substring|sum"
    r"|timezone|translate|trunc|unaccent|unnest|upper|variance|version|width_bucket|year"
    r"|(?:array|date|jsonb?|make|percentile|pg_get|quote|regexp|st|stddev|string|to|ts|var)_\w+"
    r"|\w+_(?:description|distance|is_visible|timestamp|tsquery)|timestamp"
    r"|pg_(?:backend_pid|is_\w+|typeof|\w*size\w*)"
)

_REDIS_HEAD = re.compile(rb"([*$])(\d{1,9})\r\n")
_REDIS_READS = re.compile(
    rb"m?get(?:range|bit)?|exists|type|p?ttl|keys|[hsz]?scan|strlen|dbsize|info|time|echo|bitcount"
    rb"|h(?:m?get|getall|keys|vals|len|exists|strlen)|l(?:range|len|index|pos)|pfcount|\w+_ro"
    rb"|s(?:members|m?ismember|card|inter|union|diff)|z(?:card|count|m?score|(?:rev)?rank)"
    rb"|[xz](?:rev)?range(?:by\w+)?|x(?:len|read|info)|geo(?:pos|dist|hash|search)|json\.m?get"
    rb"|ft\.(?:search|aggregate|info)|hello|auth|select|ping|client|multi|exec|(?:un)?watch|quit",
    re.IGNORECASE,
)

_MONGO = re.compile(  # an OP_MSG, or the OP_QUERY that opens a connection
    rb".{8}\0{4}(?:\xdd\x07\0\0.{4}\0.{5}(\w+)\0|\xd4\x07\0\0.{4}admin\.\$cmd\0)", re.DOTALL
)
_MONGO_DATABASE = re.compile(rb"\x02\$db\0.{4}([^\0]+)", re.DOTALL)
_MONGO_READS = re.compile(
    rb"find|getMore|aggregate|count|distinct|explain|list\w+|\w+Stats|buildinfo|hello|ismaster|ping"
    rb"|sasl\w+|authenticate|killCursors|endSessions|\w+Transaction",
    re.IGNORECASE,
)


def programs(words: list[str], folder: str) -> Iterator[tuple[str, list[str]]]:
    """Each program that a command starts, such as "git push", and the places where it works."""
    while len(words) > 1 and _BEFORE_A_PROGRAM.fullmatch(words[0]):
        words = words[1:]
    if not words or "=" in words[0]:
        return
    name, rest = re.sub(r"(?<=python)[\d.]+|\.exe$", "", PurePath(words[0]).name), words[1:]
    if name in _SHELLS and (flags := [w for w in rest[:-1] if re.fullmatch(r"-[a-z]*c", w)]):
        yield from _script(rest[rest.index(flags[0]) + 1], folder)
        return
    if name in _VERBS:
        while len(rest) > 1 and rest[0].startswith("-"):
            if rest[0] == "-C":
                folder = str(PurePath(folder, rest[1]))
            rest = rest[2 if rest[0] in ("-C", "-c") else 1 :]
        name += f" {rest[0]}" if rest and re.fullmatch(r"[a-z-]+", rest[0]) else ""
    elif name == "rsync" and any(":" in word for word in rest):
        name += " remote"
    searches = name in _SEARCHES and not any(">" in word for word in rest)
    yield name, [folder, *(word for word in rest if searches and word.startswith("/"))]


def _script(text: str, folder: str) -> Iterator[tuple[str, list[str]]]:
    reader = shlex.shlex(text.replace("\\\n", ""), posix=True, punctuation_chars=_BETWEEN)
    reader.whitespace, reader.whitespace_split, reader.commenters = " \t\r", True, ""
    try:
        tokens = list(reader)
    except ValueError:  # an odd quote, as in a here-document
        tokens = re.findall(rf"[{_BETWEEN}]|[^\s{_BETWEEN}]+", text)
    words: list[str] = []
    for token in [*tokens, ";"]:
        if not token or token.strip(_BETWEEN):
            words.append(token)
            continue
        if words[:1] == ["cd"]:
            folder = str(PurePath(folder, os.path.expanduser([*words, "~"][1])))  # noqa: PTH111
        else:
            yield from programs(words, folder)
        words = []


def writes(sql: str, *, functions: bool = True) -> bool:
    """Whether any statement may change a database. With `functions`, one of its own may."""
    return any(
        _CHANGES.search(statement) or (functions and _calls_own_function(statement))
        if _ASKS.match(statement)
        else not _HARMLESS.match(statement)
        for statement in _statements(sql)
    )


def _calls_own_function(statement: str) -> bool:
    # A bracket may also list columns, as in `AS t(a, b)` and `WITH t(a, b) AS`.
    called = (name for before, name, after in _CALL.findall(statement) if not (before or after))
    return not all(map(_BUILT_IN.fullmatch, called))


def sets_session(sql: str) -> bool:
    """Whether it changes a setting of its connection that outlasts the transaction."""
    if not _MAY_SET.search(sql):
        return False
    return any(map(_SETS.match, _statements(sql)))


def _statements(sql: str) -> list[str]:
    code = _NOT_CODE.sub(lambda found: " quoted" if found[0][0] in '"`' else " ", sql.lower())
    return code.replace("\n", " ").split(";")


def is_redis_read(data: bytes) -> bool:
    """Whether these are whole commands to Redis, which only read."""
    at, first, names = 0, False, list[bytes]()
    while head := _REDIS_HEAD.match(data, at):
        at = head.end() if head[1] == b"*" else head.end() + int(head[2]) + 2
        names += [data[head.end() : at - 2]] if first else []
        first = head[1] == b"*"
    return bool(names) and at == len(data) and all(map(_REDIS_READS.fullmatch, names))


def is_compressed(message: bytes) -> bool:
    return message[8:16] == b"\0\0\0\0\xdc\x07\0\0"  # MongoDB's OP_COMPRESSED


def mongo(data: bytes) -> tuple[str | None, bool] | None:
    """Of a message to MongoDB: its database, unless it is for the server, and whether it reads."""
    if is_compressed(data):
        return "", False  # it can't be read, so it may write anywhere
    if not (message := _MONGO.match(data)):
        return None
    named = _MONGO_DATABASE.search(data)
    database = named[1].decode(errors="replace") if named and named[1] != b"admin" else None
    reads = _MONGO_READS.fullmatch(message[1] or b"hello")
    return database, bool(reads) and not re.search(rb"\$(?:out|merge)\0", data)
