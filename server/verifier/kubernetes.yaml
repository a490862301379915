# Push the image of server/verifier/Dockerfile to your registry, name it in both `image` lines, and then:
#
#   dipmark analysts add NAME
#   dipmark signing rotate --signing-key signing-key
#   kubectl create secret generic dipmark-keys --from-file=dipmark.toml
#   kubectl create secret generic dipmark-signing-key --from-file=signing-key
#   kubectl apply -f server/verifier/kubernetes.yaml
#
# The server uses the same Secret, dipmark-keys. Add all analysts before you create it, or replace it afterwards.
# Put a TLS proxy in front of the Service. For a model's help, add `--with-model http://dipmark:8000` to the
# arguments, and that server's API key as VLLM_API_KEY.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dipmark-verifier
spec:
  replicas: 1  # each replica keeps its own count for the analysts' rate limits
  selector:
    matchLabels: {app: dipmark-verifier}
  template:
    metadata:
      labels: {app: dipmark-verifier}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8100"
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 65534}
      initContainers:  # the Secret's mount hides the image's tokenizers, so they are copied out
        - name: tokenizers
          image: registry.example.com/dipmark-verifier:0.3.0
          command: [cp, -R, /etc/dipmark/tokenizers/., /tokenizers]
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: tokenizers, mountPath: /tokenizers}
      containers:
        - name: verifier
          image: registry.example.com/dipmark-verifier:0.3.0
          args: [--host, 0.0.0.0, --signing-key, /etc/dipmark-signing/signing-key]
          ports:
            - {name: http, containerPort: 8100}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 6Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: keys, mountPath: /etc/dipmark, readOnly: true}
            - {name: tokenizers, mountPath: /etc/dipmark/tokenizers, readOnly: true}
            - {name: signing-key, mountPath: /etc/dipmark-signing, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: dipmark-keys, defaultMode: 288}  # 0440
        - name: signing-key
          secret: {secretName: dipmark-signing-key, defaultMode: 288}
        - name: tokenizers
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: dipmark-verifier
spec:
  selector: {app: dipmark-verifier}
  ports:
    - {name: http, port: 8100, targetPort: http}
