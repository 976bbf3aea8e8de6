# Replica 0 of a ProxyGroup reads a certificate from the API server at each TLS handshake. Where one service account
# has more than about 300 requests waiting, the API server turns the rest away. This lets 3,000 wait.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: tailscale
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 30
    lendablePercent: 90
    limitResponse:
      type: Queue
      queuing: {queues: 64, handSize: 6, queueLengthLimit: 500}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: tailscale
spec:
  priorityLevelConfiguration: {name: tailscale}
  matchingPrecedence: 8000 # Ahead of the schema for all service accounts.
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {namespace: tailscale, name: "*"}
      resourceRules:
        - {verbs: [get], apiGroups: [""], resources: [secrets], namespaces: [tailscale]}
