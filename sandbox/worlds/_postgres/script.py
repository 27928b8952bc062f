"""Reading a script as psql does, with the files that it names. No server is needed."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox._files import read_bytes
from sandbox.worlds._shared import SeedError, check_seed_file, read_script

FLAGS = re.IGNORECASE | re.DOTALL
# The world has a database already, and the text is UTF-8 by now.
SKIPPED = re.compile(
    r"\\(?:restrict|unrestrict|c|connect|echo|encoding|pset|timing|set\s+ON_ERROR_STOP)\b"
    r"|(?:CREATE|DROP|COMMENT\s+ON)\s+DATABASE\b|(?:GRANT|REVOKE)\b[^;]*\bON\s+DATABASE\b"
    r"|SET\s+(?:client_encoding|NAMES|SESSION\s+AUTHORIZATION)\b",
    FLAGS,
)
_TOKEN = re.compile(
    r"""--[^\n]*|/\*|\\[^\n]*|[();]|"[^"]*"?|(?<![\w$])E'(?:[^'\\]|\\.|'')*+'?|'[^']*'?
    |(?<![\w$])(?P<quote>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=quote)|\Z)|\b(?:BEGIN\s+ATOMIC|CASE|END)\b
    |::|:(?:'\w+'|"\w+"|\{\?\w+\}|\w+)
    |(?<![.$])(?<!\bAS\ )\b(?P<clock>current_(?:date|time|timestamp)|localtime(?:stamp)?)\b
    (?:\(\d\))?""",
    FLAGS | re.VERBOSE,
)
_BLANK = re.compile(r"(?:\s+|--[^\n]*)*+")
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_COPY = re.compile(r"COPY\b.*\bFROM\s+STDIN\b", FLAGS)
_COPY_DATA = re.compile(r"[^\n]*\n(.*?)^\\\.\r?$", re.DOTALL | re.MULTILINE)
_FILE = r"(?!program\s|pstdin\b)(?:'(?P<quoted>[^']*)'|(?P<bare>[^\s;]+))"
_INCLUDE = re.compile(rf"\\(?:i|include|(?P<beside>ir|include_relative))\s+{_FILE}")
_CLIENT_COPY = re.compile(rf"\\(copy\s+[^\s(].*?\bfrom)\s*{_FILE}(?P<options>.*)", FLAGS)
_ENCODING = re.compile(
    rb"(?im)^\s*(?:SET\s+(?:client_encoding|NAMES)|\\encoding)\W*(?:TO\W+)?([-\w]+)"
)
_LOCALE = re.compile(r"\b(\w*LOCALE\w*|LC_\w+|ICU_RULES)\s*=?\s*('[^']*'|\w+)", FLAGS)


class Statement(NamedTuple):
    files: tuple[Path, ...]  # the seed, and each file that leads from it to the statement
    line: int
    sql: str
    command: str = ""  # one of psql's own, which stands alone or ends the SQL
    data: bytes | None = None  # the rows of a COPY
    source: Path | None = None  # their file, if they are not in the script

    def error(self, problem: str, below: int = 0) -> SeedError:
        return SeedError(f"{self.files[-1]}, line {self.line + below}: {problem}")


class Script:
    """A `.sql` seed. Its `digest` owes nothing to the comments between its statements."""

    def __init__(self, path: Path) -> None:
        self.statements: list[Statement] = []
        self.locale: dict[str, str] = {}  # what its CREATE DATABASE says of one
        self._encoding = "utf-8"
        hasher = hashlib.sha256()
        for each in self._read(path):
            if re.match(r"CREATE\s+DATABASE\b", each.sql, FLAGS):
                self.locale = {key.upper(): value for key, value in _LOCALE.findall(each.sql)}
            if not SKIPPED.match(text := each.sql + each.command):
                self.statements.append(each)
                data = b"None" if each.data is None else each.data
                hasher.update((b"%b\0%b\0" % (text.encode(), data)).replace(b"\r\n", b"\n"))
        self.digest = hasher.hexdigest()

    def _read(self, *files: Path) -> Iterator[Statement]:
        check_seed_file(path := files[-1])
        content = read_bytes(path, error=SeedError)
        if declared := _ENCODING.search(content):
            self._encoding = re.sub(r"(?i)^WIN(?=\d)", "cp", declared[1].decode())
        script = read_script(path, self._decoded(content))
        line, counted, start = 1, 0, _skip_blank(script, 0)
        while start < len(script):
            line, counted = line + script.count("\n", counted, start), start
            cut, end = _statement_end(script, start)
            each = Statement(files, line, script[start:cut], script[cut:end].rstrip())
            if copy := _CLIENT_COPY.match(each.command):
                each = each._replace(sql=f"{copy[1]} STDIN{copy['options']}", command="")
            if copy and (copy["bare"] or "").lower() != "stdin":
                source = _named(each, copy)
                each = each._replace(data=self._rows(source, copy["options"]), source=source)
            elif _COPY.match(each.sql):
                if not (rows := _COPY_DATA.match(script, end)):
                    raise each.error(
                        "the data of this COPY needs a last line with only \\. on it. Add one, or "
                        "see if the file was cut short."
                    )
                each, end = each._replace(data=rows[1].encode()), rows.end()
            if not (include := _INCLUDE.match(each.command)):
                yield each
            elif (inner := _named(each, include)) in files:
                raise each.error(f"{inner} includes itself. Take this line out.")
            else:
                yield from self._read(*files, inner)
            start = _skip_blank(script, end)

    def _decoded(self, content: bytes) -> str | None:
        """UTF-8 comes first: an editor changes the encoding, and not the line that names it."""
        for encoding in ("utf-8-sig", self._encoding):
            with suppress(UnicodeDecodeError, LookupError):
                return content.decode(encoding)
        return None

    def _rows(self, path: Path, options: str) -> bytes:
        content = read_bytes(path, error=SeedError)
        text = None if re.search("ENCODING|BINARY", options, FLAGS) else self._decoded(content)
        return content if text is None else text.encode()


def _named(statement: Statement, command: re.Match[str]) -> Path:
    """psql looks in the working folder, which is often meant to be the script's."""
    name = Path(command["quoted"] or command["bare"] or "").expanduser()
    folders = [Path(), statement.files[-1].parent][bool(command.groupdict().get("beside")) :]
    for folder in folders:
        if (folder / name).is_file():
            return (folder / name).resolve()
    raise statement.error(f"there is no file {name}. Give its path from the script's folder.")


def tokens(script: str, at: int = 0) -> Iterator[tuple[re.Match[str], int]]:
    """Each piece that is not plain SQL, and where it ends."""
    while token := _TOKEN.search(script, at):
        at = _comment_end(script, token.start()) if token[0] == "/*" else token.end()
        yield token, at


def _statement_end(script: str, start: int) -> tuple[int, int]:
    """Where its SQL ends, and where any command after that does.

    A semicolon ends nothing inside brackets, or in a function's body of plain SQL.
    """
    brackets = blocks = 0
    for token, end in tokens(script, start):
        word = token[0][:5].upper()
        brackets += (word == "(") - (word == ")")
        blocks += word == "BEGIN" or (blocks and (word == "CASE") - (word == "END"))
        if word[0] == "\\":
            return token.start(), end
        if word == ";" and brackets <= 0 and not blocks:
            return end, end
    return len(script), len(script)


def _skip_blank(script: str, at: int) -> int:
    at = _BLANK.match(script, at).end()  # type: ignore[union-attr]
    while script.startswith("/*", at) and (end := _comment_end(script, at)) <= len(script):
        at = _BLANK.match(script, end).end()  # type: ignore[union-attr]
    return at


def _comment_end(script: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(script, start):
        if not (depth := depth + (1 if edge[0] == "/*" else -1)):
            return edge.end()
    return len(script) + 1  # never closed, which the server will say
