"""The tensor viewer's requests, as another editor would send them."""

import base64

import numpy as np


def open_tensor(session, expression):
    """The history of the expression. Its last sample is the present one."""
    return session.request("tensorOpen", expression=expression, frameId=session.frames()[0]["id"])["history"]


def sample_of(session, expression):
    return open_tensor(session, expression)[-1]["id"]


def decoded(block, field="numbers"):
    dtype = "<f8" if field == "numbers" else bool
    return np.frombuffer(base64.b64decode(block[field]), dtype).reshape(block["shape"])


def numbers(session, sample, **arguments):
    return decoded(session.request("tensorRead", sample=sample, **arguments))


def texts(session, sample, **arguments):
    block = session.request("tensorRead", sample=sample, text=True, **arguments)
    return np.array(block["text"], object).reshape(block["shape"]).tolist()


def export(session, sample, path, **arguments):
    """The error, or None."""
    session.request("tensorExport", sample=sample, path=str(path), **arguments)
    return session.event("tensorExported")["body"].get("error")
