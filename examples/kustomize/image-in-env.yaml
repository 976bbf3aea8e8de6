# Lets `images:` reach the operator's PROXY_IMAGE.
images:
  - {kind: Deployment, path: spec/template/spec/containers/env/value}
