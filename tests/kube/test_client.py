"""What a request says when the service account's token cannot be read."""

import errno
import os

import pytest

from containerboot.base.errors import Transient
from containerboot.kube import client


@pytest.mark.parametrize(
    ("number", "fix"), [(errno.ENOENT, "automountServiceAccountToken"), (errno.EMFILE, "Raise the limit on open files")]
)
def test_the_fix_suits_the_cause(monkeypatch, number, fix):
    def refuse(*args, **options):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(client, "open", refuse, raising=False)
    with pytest.raises(Transient, match=fix):
        client._token()
