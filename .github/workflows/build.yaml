# docs/contributing/releasing.md has the variables and secrets. Forgejo reads this folder too.
name: build

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions: {}

concurrency:
  group: build-${{ github.ref }}

jobs:
  check:
    name: Lint and quick tests
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065 # v5.6.0
        with:
          python-version: "3.13"
      - run: make lint unit

  release:
    name: Build, push and sign
    if: startsWith(github.ref, 'refs/tags/')
    needs: check
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
      - uses: actions/setup-go@d35c59abb061a4a6fb18e82ac0862c26744d6ab5 # v5.5.0
        with:
          go-version: stable
          cache: false
      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install -y podman qemu-user-static
          go install github.com/google/go-containerregistry/cmd/crane@v0.21.6
          go install github.com/anchore/syft/cmd/syft@v1.44.0
          go install github.com/sigstore/cosign/v3/cmd/cosign@v3.0.4
      - name: Log in to the registry
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: printenv REGISTRY_PASSWORD | crane auth login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
      - run: make release
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          SOURCE_URL: ${{ github.server_url }}/${{ github.repository }}
          BASE_IMAGE: ${{ vars.BASE_IMAGE }}
          GO_IMAGE: ${{ vars.GO_IMAGE }}
          DEBIAN_SNAPSHOT: ${{ vars.DEBIAN_SNAPSHOT }}
          COSIGN_KEY: env://COSIGN_PRIVATE_KEY
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
