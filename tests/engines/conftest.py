import pytest

from tests.lab.acme import CertificateAuthority


@pytest.fixture
def ca(lab):
    return lab.own(CertificateAuthority(lab))


@pytest.fixture
def client(lab):
    return lab.node()
