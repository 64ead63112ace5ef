"""A blocking client of `tf-dap lsp`, over its standard input and output."""

import http.client
import itertools
import json
import queue
import re
import subprocess
import threading

from support.client import PATIENCE_SECONDS, TF_DAP

EVERYWHERE = {"start": {"line": 0, "character": 0}, "end": {"line": 10**6, "character": 0}}
_REFRESHES = {"workspace": {"inlayHint": {"refreshSupport": True}, "codeLens": {"refreshSupport": True}}}


class Editor:
    def __init__(self, command=(*TF_DAP, "lsp"), **popen_options):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **popen_options)
        self._numbers = itertools.count(1)
        self._inbox = queue.Queue()
        self._unread = []
        self._open = set()
        threading.Thread(target=self._read, daemon=True).start()
        started = self.request("initialize", processId=None, rootUri=None, capabilities=_REFRESHES)
        self.capabilities = started["capabilities"]
        self._post(method="initialized", params={})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.request("shutdown")
            self._post(method="exit")
            assert self.process.wait(PATIENCE_SECONDS) == 0
        finally:
            self.process.kill()

    def show(self, path, text):
        """Open the file with this text, or change it to that. Gives its diagnostics."""
        document = {"uri": path.as_uri(), "version": next(self._numbers)}
        if path in self._open:
            change = {"textDocument": document, "contentChanges": [{"text": text}]}
            self._post(method="textDocument/didChange", params=change)
        else:
            self._open.add(path)
            opened = {"textDocument": {**document, "languageId": "python", "text": text}}
            self._post(method="textDocument/didOpen", params=opened)
        return self.told("textDocument/publishDiagnostics")["diagnostics"]

    def close(self, path):
        self._open.remove(path)
        self._post(method="textDocument/didClose", params={"textDocument": {"uri": path.as_uri()}})
        return self.told("textDocument/publishDiagnostics")["diagnostics"]

    def ask(self, feature, path, **params):
        return self.request(f"textDocument/{feature}", textDocument={"uri": path.as_uri()}, **params)

    def request(self, method, **params):
        number = next(self._numbers)
        self._post(id=number, method=method, **({"params": params} if params else {}))
        reply = self._take(lambda message: message.get("id") == number and "method" not in message)
        assert "error" not in reply, reply
        return reply["result"]

    def told(self, method):
        return self._take(lambda message: message.get("method") == method).get("params")

    def forget(self):
        self._unread.clear()

    def _post(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.process.stdin.flush()

    def _take(self, wanted):
        while not (found := next(filter(wanted, self._unread), None)):
            message = self._inbox.get(timeout=PATIENCE_SECONDS)
            assert message, "the language server ended"
            assert message.get("method") != "window/showMessage", message
            if "method" in message and "id" in message:
                self._post(id=message["id"], result=None)
            self._unread.append(message)
        self._unread.remove(found)
        return found

    def _read(self):
        while length := http.client.parse_headers(self.process.stdout)["Content-Length"]:
            self._inbox.put(json.loads(self.process.stdout.read(int(length))))
        self._inbox.put(None)


def offset(text, position):
    """Of a position, which counts UTF-16 code units."""
    start = [0, *(found.end() for found in re.finditer(r"\r\n|\r|\n", text))][position["line"]]
    return start + len(text[start:].encode("utf-16-le")[: 2 * position["character"]].decode("utf-16-le"))


def covered(text, span):
    return text[offset(text, span["start"]) : offset(text, span["end"])]


def edited(text, edits):
    for edit in sorted(edits, key=lambda edit: -offset(text, edit["range"]["start"])):
        start, end = (offset(text, edit["range"][side]) for side in ("start", "end"))
        text = text[:start] + edit["newText"] + text[end:]
    return text
