import pytest

from tests.engines.docker import Docker
from tests.lab.acme import CertificateAuthority


@pytest.fixture
def ca(lab):
    return lab.own(CertificateAuthority(lab))


@pytest.fixture
def client(lab):
    return lab.node()


@pytest.fixture
def docker(lab, ca):
    return Docker(lab, ca)
