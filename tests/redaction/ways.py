"""The ways in which a name can label a secret. Each is `way(name, secret)`, as an app spells it."""

import base64
import csv
import html
import io
import json
import re
import shlex
import sqlite3
from collections import namedtuple
from contextlib import closing, suppress
from urllib.parse import quote, urlencode

import yaml


def rows(name, secret):
    return [["id", "user", name, "plan"], [1, "ann", secret, "gold"], [2, "bob", None, "free"]]


def delimited(name, secret, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows(name, secret))
    return text.getvalue()


def drawn(name, secret, left, middle, right, rule):
    width = max(len(name), len(secret))
    lines = [
        left + middle.join(str(cell or "").ljust(width) for cell in row) + right
        for row in rows(name, secret)
    ]
    return "\n".join(["Here are the users, as asked:", "", lines[0], rule, *lines[1:], "(2 rows)"])


def from_sqlite(name, secret):
    with closing(sqlite3.connect(":memory:")) as connection:
        cursor = connection.execute(f'select 1 as id, ? as "{name}"', [secret])
        return cursor.description, cursor.fetchall()


def encoded(text, encode=base64.b64encode):
    return encode(text.encode()).decode()


def decoded(value):
    """A value as text, with all that reads as base64 decoded."""

    def plain(run):
        with suppress(ValueError):
            text = base64.urlsafe_b64decode(run[0].replace("\\n", "") + "==").decode()
            if text.replace("\n", "").isprintable():
                return decoded(text)
        return run[0]

    text = value if isinstance(value, str) else repr(value)
    return re.sub(r"(?:[\w+/-]{76}(?:\n|\\n))+[\w+/=-]*|[\w+/-]{20,}=*", plain, text)


def multipart(name, secret):
    part = 'Content-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'.format
    return f"--edge\r\n{part('user', 'ann')}--edge\r\n{part(name, secret)}--edge--\r\n"


Column = namedtuple("Column", "name type_code")

TABLES = {
    "columns and rows": lambda n, s: {"columns": rows(n, s)[0], "rows": rows(n, s)[1:]},
    "rows, then columns": lambda n, s: {"data": [(1, s), (2, None)], "fields": ("id", n)},
    "one row": lambda n, s: {"columns": ["id", n], "types": ["int", "citext"], "row": [1, s]},
    "one column": lambda n, s: {"columns": [n], "rows": [[s]]},
    "a header row": rows,
    "a ragged sheet": lambda n, s: {"values": [["Staff"], ["user", n, "note"], ["ann", s]]},
    "a cursor's description": from_sqlite,
    "described columns": lambda n, s: {"cols": [Column("id", 23), Column(n, 25)], "r": [(1, s)]},
    "wrapped cells": lambda n, s: {
        "schema": {"fields": [{"name": "id", "type": "INT"}, {"name": n, "type": "STRING"}]},
        "rows": [{"f": [{"v": "1"}, {"v": s}]}],
    },
    "a table of settings": lambda n, s: {
        "columns": ["name", "scope", "value"],
        "rows": [["region", "all", "north"], [n, "all", s]],
    },
    "by column": lambda n, s: {"user": {0: "ann"}, n: {0: s}},
    "a table as JSON": lambda n, s: json.dumps({"columns": ["id", n], "rows": [[1, s]]}, indent=1),
    "a printed table": lambda n, s: str([tuple(row) for row in rows(n, s)]),
    "CSV": delimited,
    "quoted CSV": lambda n, s: delimited(n, s, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "semicolons": lambda n, s: delimited(n, s, delimiter=";"),
    "tabs": lambda n, s: delimited(n, s, delimiter="\t"),
    "CSV with spaces": lambda n, s: f"id, {n}, plan\n1, {s}, gold\n",
    "CSV from a spreadsheet": lambda n, s: f"\ufeffuser,{n}\r\nann,{s}",
    "CSV that begins with it": lambda n, s: f"{n},plan\n{s},gold",
    "pg_dump": lambda n, s: f"COPY public.t (id, {n}) FROM stdin;\n1\t{s}\n\\.\n",
    "CSV with a short row": lambda n, s: f"user,{n},note\nann,{s}\nbob,,new\n",
    "CSV with a long row": lambda n, s: f"user,{n}\nann,{s},left over\n",
    "a printed ragged sheet": lambda n, s: str([["user", n, "note"], ["ann", s]]),
    "CSV with a blank line": lambda n, s: f"user,{n}\n\nann,{s}\n",
    "CSV with doubled line ends": lambda n, s: delimited(n, s, lineterminator="\r\r\n"),
    "CSV with blank lines": lambda n, s: f"user,{n}\n\nbob,\n\nann,{s}\n\n",
    "a series": lambda n, s: (
        f"0    ann\nName: user, dtype: str\n0    {s}\n1    NaN\nName: {n}, dtype: object"
    ),
    "a frame with an index": lambda n, s: f"  {n:>30}\nid{'':30}\n1 {s:>30}",
    "CSV of one column": lambda n, s: f"{n}\n{s}\n",
    "CSV of settings": lambda n, s: f"name,value\nregion,north\n{n},{s}\n",
    "Markdown": lambda n, s: drawn(n, s, "| ", " | ", " |", "|---|---|:--|--:|"),
    "Markdown with marks": lambda n, s: f"| # | **{n}** |\n|-|-|\n| a\\|b | `{s}` |",
    "psql": lambda n, s: drawn(n, s, " ", " | ", "", "----+----+----+----"),
    "boxes": lambda n, s: drawn(n, s, "│ ", " │ ", " │", "├───┼───┼───┼───┤"),
    "aligned": lambda n, s: drawn(n, s, "", "  ", "", "--  ----  ----  ----"),
    "a data frame": lambda n, s: f"   id user {n:>30}\n0   1  ann {s:>30}",
    "HTML": lambda n, s: (
        f"<table><tr><th>user</th><th>{n}</th></tr>\n<tr><td>ann</td><td>{s}</td></tr></table>"
    ),
    "INSERT": lambda n, s: (
        f"INSERT INTO t (id, \"{n}\", at)\nVALUES (1, '{s}', now()), (2, '', 0);"
    ),
    "INSERT's parameters": lambda n, s: {
        "sql": f"INSERT INTO t (id, at, {n.replace('-', '_')}) VALUES (?, now(), ?)",
        "params": [1, s],
    },
    "UPDATE's parameters": lambda n, s: {
        "sql": f"update t set {n.replace('-', '_')} = %s where id = %s",
        "params": (s, 1),
    },
}
BESIDE = {
    "a value": lambda n, s: {"value": s, "name": n},
    "a setting": lambda n, s: {"variable": n, "setting": s},
    "a printed setting": lambda n, s: f"variable : {n}\nsetting  : {s}\n",
    "any other field": lambda n, s: {"label": n, "entry": s, "owner": "ann1990x"},
    "typed attributes": lambda n, s: {"key": {"S": n}, "value": {"S": s}},
    "a value's flag": lambda n, s: f"aws ssm put-parameter --name /db/{n} --value {s} --overwrite",
    "a parameter": lambda n, s: [{"ParameterKey": n, "ParameterValue": s}],
    "a patch": lambda n, s: [{"op": "replace", "path": f"/db/{n}", "value": s}],
    "a change": lambda n, s: {n: {"old": None, "new": s}},
    "an id selector": lambda n, s: {"selector": f"#{n}", "text": s},
    "an attribute selector": lambda n, s: {"locator": f"form input[name='{n}']", "what": s},
    "a described element": lambda n, s: {"element": f"{n} textbox", "ref": "e12", "text": s},
    "a class selector": lambda n, s: {"selector": f"#login .{n}-field", "keys": s},
    "a file": lambda n, s: {"path": f"/run/secrets/{n}", "content": s},
    "a flat reply": lambda n, s: ["user", "ann", n, s],
    "a flag": lambda n, s: ["tool", "--verbose", f"--{n}", s],
    "YAML": lambda n, s: yaml.dump({"env": [{"name": "A", "value": "b"}, {"name": n, "value": s}]}),
    "YAML, value first": lambda n, s: f"- value: {s}\n  name: {n}\n- value: north\n  name: B\n",
    "a printed record": lambda n, s: str([{"name": n, "value": s}, {"name": "B", "value": "c"}]),
    "XML attributes": lambda n, s: f'<add key="{n}" value="{s}"/><add key="b" value="north"/>',
    "XML elements": lambda n, s: f"<property><name>{n}</name>\n<value>{s}</value></property>",
    "a property list": lambda n, s: f"<key>{n}</key><string>{s}</string><string>north</string>",
    "a call in code": lambda n, s: f'page.fill("#{n}", "{s}")',
}
IN_TEXT = {
    "a field": lambda n, s: {n: s},
    "YAML's mapping": lambda n, s: f"db:\n  {n}: {s}\n  port: 5432\n",
    "YAML's block": lambda n, s: f"{n}: |\n  {s}\n",
    "an aligned setting": lambda n, s: f'{n}    = "{s}"',
    "a subscript": lambda n, s: f'os.environ["{n}"] = "{s}"',
    "a typed constant": lambda n, s: f'{n}: str = "{s}"',
    "a tab": lambda n, s: f"{n}:\t{s}",
    "bold": lambda n, s: f"**{n}:** `{s}`",
    "the next line": lambda n, s: f"{n}:\n{s}\nKeep it safe.",
    "a fence": lambda n, s: f"Your {n} is:\n\n```\n{s}\n```",
    "a heading": lambda n, s: f"## {n}\n{s}\n",
    "YAML's list": lambda n, s: f"{n}:\n  - {s}\n",
    "YAML's value": lambda n, s: f"{n}:\n  value: {s}\n",
    "a lone row": lambda n, s: f"| {n} | {s} |",
    "an arrow": lambda n, s: f"{n} (temporary) -> {s}",
    "markup": lambda n, s: f"<dt><b>{n}:</b></dt>\n<dd><code>{s}</code></dd>",
    "colours": lambda n, s: f"\x1b[1m {n}\x1b[0m: \x1b[32m{s}\x1b[0m",
    "a page's snapshot": lambda n, s: f'- textbox "{n}" [ref=e3]: {s}',
    "a printed list": lambda n, s: f"{n} = ['{s}']",
    "a shell's default": lambda n, s: f"${{{n}:-{s}}}",
    "a sentence": lambda n, s: f"The {n} for bob is {s}, so keep it.",
    "escaped JSON in a log": lambda n, s: f"sent {json.dumps(json.dumps({n: s}))}",
    "a form": lambda n, s: urlencode({n: s, "user[plan]": "gold"}),
    "a nested form": lambda n, s: urlencode({"a": 1, f"user[{n}]": s}),
    "a form with colons": lambda n, s: urlencode({"a": 1, n.replace("_", ":"): s}),
    "a form with spaces": lambda n, s: urlencode({"a": 1, n.replace("_", " "): s}),
    "multipart": multipart,
    "multipart bytes": lambda n, s: multipart(n.replace("_", " "), s).encode() + b"\xff",
    "base64": lambda n, s: {"content": encoded(f"DEBUG=1\n{n}={s}\n"), "encoding": "base64"},
    "wrapped base64": lambda n, s: encoded(f"# é {'-' * 90}\n{n}={s}\n", base64.encodebytes),
    "a data URL": lambda n, s: f"data:application/json;base64,{encoded(json.dumps({n: s}))}",
    "base64 twice": lambda n, s: encoded(encoded(f"{n}={s}"), base64.urlsafe_b64encode),
}
LABELLED = TABLES | BESIDE | IN_TEXT

COMMANDS = [
    "curl -s -u ann:%s https://api.example",
    "curl https://api.example \\\n  --user 'ann:%s'",
    "curl -sSu ann:%s https://api.example",
    "http -a ann:%s api.example",
    "mysql -h db -u root -p%s shop",
    "mysqldump -p'%s' shop",
    "sshpass -p %s ssh -p 2222 db",
    "docker login -u ann -p %s",
    "redis-cli -a %s ping",
    "sqlcmd -U sa -P %s",
    "htpasswd -bc .htpasswd ann %s",
    "smbclient -U ann%%%s //host/share",
    "keytool -list -storepass %s -v",
    "gh secret set DB --body %s",
    "openssl rsa -passin pass:%s -in a.pem",
    "ssh-keygen -N %s -f id",
]
# These carry their own label.
UNNAMED = {
    **{command: lambda s, command=command: command % s for command in COMMANDS},
    **{
        f"the words of {command}": lambda s, c=command: shlex.split((c % s).replace("\\\n", ""))
        for command in COMMANDS
    },
    **{
        text: lambda s, text=text: text % s
        for text in (
            "CREATE USER app WITH PASSWORD '%s';",
            "alter role app encrypted password '%s' valid until 'infinity'",
            "CREATE USER 'app'@'db' IDENTIFIED BY '%s'",
            "CREATE USER app IDENTIFIED WITH caching_sha2_password BY '%s'",
            "CREATE LOGIN app WITH PASSWORD = N'%s'",
            "SET PASSWORD FOR app = PASSWORD('%s')",
            "machine api.example login ann password %s",
            "machine api.example\n  login ann\n  password %s\n",
            "db.example:5432:shop:app:%s\n",
            "CREATE USER app IDENTIFIED BY %s",
            'requests.get(url, auth=("ann", "%s"))',
            "smtp.login(user, '%s')",
            'source.setPassword("%s");',
            "user:ann password:%s",
            "echo %s | docker login -u ann --password-stdin",
            "echo 'ann:%s' | chpasswd",
            "redis-cli AUTH %s",
            "rabbitmqctl add_user ann %s",
            "ENV DB_PASSWORD %s",
            "requirepass %s\n",
            "aws configure set aws_secret_access_key %s",
            '<input type="password" value="%s">',
            "https://hooks.slack.com/services/T0/B0/%s",
            "https://discord.com/api/webhooks/1/%s",
        )
    },
    "whose it is": lambda s: {"PASSWORD_ADMIN": s},
    "whose it is, in text": lambda s: f"apiKeyStripe={s}",
    **{
        f"under {name}": lambda s, name=name: {name: s}
        for name in ("Passwort", "contraseña", "密码", "github_pat", "recovery_codes")
    },
    "a session's cookie": lambda s: {"sessionid": s},
    "a login to Vault": lambda s: f"vault login {s}",
    "a secure parameter": lambda s: {"Name": "/prod/x", "Type": "SecureString", "Value": s},
    "an element with attributes": lambda s: f'<wsse:Password Type="text">{s}</wsse:Password>',
    "JSON in a URL": lambda s: "state=" + quote(json.dumps({"password": s})),
    "JSON in HTML": lambda s: html.escape(json.dumps({"password": s})),
    "credentials": lambda s: {"credentials": ["ann", s]},
    "a bare token": lambda s: {"token": s},
}
