# Switches every proxy of Tailscale's operator to this image. In the kustomization that has the operator:
#
# components:
#   - containerboot  # A copy of this folder.
# images:
#   - {name: containerboot-image, newName: registry.example.com/containerboot, newTag: 0.2.0}
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - watch.yaml
configurations:
  - image-in-env.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: operator, namespace: tailscale}
      spec:
        template:
          spec:
            containers:
              - name: operator
                env:
                  - {name: PROXY_IMAGE, value: containerboot-image}
