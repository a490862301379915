# Push the image of server/Dockerfile to your registry, name it in every `image` line, and then:
#
#   kubectl create secret generic dipmark-keys --from-file=dipmark.toml
#   kubectl create secret generic dipmark-api-key --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f server/kubernetes.yaml
#
# Add a --from-file for each secret file that the config names. No pod starts without both Secrets. A change
# to dipmark-keys reaches the running pods, so a new key needs no restart.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dipmark
spec:
  replicas: 1
  progressDeadlineSeconds: 2400  # longer than the start-up probe
  strategy:
    # An old pod goes first. A new one would otherwise wait for ever for a GPU that no node has to spare.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: dipmark}
  template:
    metadata:
      labels: {app: dipmark}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
      containers:
        - name: server
          image: registry.example.com/dipmark-vllm:0.3.0
          args: [--vllm-config, /etc/vllm/one-gpu.yaml, --host, 0.0.0.0, --shutdown-timeout, "100"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: dipmark-api-key, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180  # half an hour, to download the model
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: keys, mountPath: /etc/dipmark, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      terminationGracePeriodSeconds: 120
      volumes:
        - name: keys
          secret: {secretName: dipmark-keys, defaultMode: 256}  # 0400
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: dipmark
spec:
  selector: {app: dipmark}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The canary. Its image must be built with the key config's tokenizers: see server/Dockerfile.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dipmark-check
spec:
  schedule: "*/15 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0  # a retry could reach a healthy replica, and hide a broken one
      activeDeadlineSeconds: 840
      template:
        spec:
          automountServiceAccountToken: false
          restartPolicy: Never
          initContainers:  # the Secret's mount hides the image's tokenizers, so they are copied out
            - name: tokenizers
              image: registry.example.com/dipmark-vllm:0.3.0
              command: [cp, -R, /etc/dipmark/tokenizers/., /tokenizers]
              securityContext:
                allowPrivilegeEscalation: false
              volumeMounts:
                - {name: tokenizers, mountPath: /tokenizers}
          containers:
            - name: check
              image: registry.example.com/dipmark-vllm:0.3.0
              command: [dipmark, check, "http://dipmark:8000"]
              env:
                - name: VLLM_API_KEY
                  valueFrom:
                    secretKeyRef: {name: dipmark-api-key, key: api-key}
              resources:
                requests: {cpu: 250m, memory: 512Mi}
              securityContext:
                allowPrivilegeEscalation: false
              volumeMounts:
                - {name: keys, mountPath: /etc/dipmark, readOnly: true}
                - {name: tokenizers, mountPath: /etc/dipmark/tokenizers, readOnly: true}
          volumes:
            - name: keys
              secret: {secretName: dipmark-keys, defaultMode: 256}
            - name: tokenizers
              emptyDir: {}
