# Push the images of server/Dockerfile and server/verifier/Dockerfile to your registry, and name them in the
# `image` lines. The canary asks the verifier, so apply server/verifier/kubernetes.yaml too.
#
#   dipmark analysts add canary > canary-key
#   kubectl create secret generic dipmark-canary --from-file=api-key=canary-key
#   kubectl create secret generic dipmark-keys --from-file=dipmark.toml
#   kubectl create secret generic dipmark-api-key --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f server/kubernetes.yaml
#
# If the config keeps secrets in their own files, add a --from-file for each one to dipmark-keys. The server
# does not start without dipmark-keys and dipmark-api-key. A change to dipmark-keys reaches the running pods,
# so a new key needs no restart.
#
# If there are tenants, give each a probe before you make dipmark-keys:
#
#   mkdir -m 700 probes && dipmark tenants probe acme > probes/acme
#   kubectl create secret generic dipmark-probes --from-file=probes
#
# To use `dipmark audit --find`, give the server the secret for the audit log's fingerprints. Put it in a new
# Secret, because the verifier can read dipmark-keys. Mount the new Secret, and set DIPMARK_AUDIT_SECRET_FILE
# to the file's path.
apiVersion: apps/v1
kind: StatefulSet  # each replica keeps its own volumes, and a rollout needs no spare GPU
metadata:
  name: dipmark
spec:
  replicas: 1
  serviceName: dipmark
  podManagementPolicy: Parallel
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
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: server
          image: registry.example.com/dipmark-vllm:0.3.0
          args: [--vllm-config, /etc/vllm/one-gpu.yaml, --host, 0.0.0.0, --shutdown-timeout, "100"]
          env:
            - {name: DIPMARK_AUDIT_LOG, value: /var/log/dipmark/audit.jsonl}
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
            capabilities: {drop: [ALL]}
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
            - {name: audit, mountPath: /var/log/dipmark}
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      terminationGracePeriodSeconds: 120
      volumes:
        - name: keys
          secret: {secretName: dipmark-keys, defaultMode: 288}  # 0440
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:  # these outlive the pods, and the StatefulSet too
    - metadata: {name: audit}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
    - metadata: {name: cache}  # the model, and vLLM's compiled graphs
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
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
# /metrics names the tenants, needs no API key, and shares its port with /v1. So only the pods listed here may
# reach that port, and clients must come through a gateway that lets only /v1 through.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dipmark
spec:
  podSelector:
    matchLabels: {app: dipmark}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: http}
      from:
        - podSelector:
            matchLabels: {dipmark-gateway: "true"}  # give your gateway's pods this label
        - podSelector:
            matchLabels: {app: dipmark-check}
        - podSelector:
            matchLabels: {app: dipmark-verifier}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
---
# The canary. It holds API keys, but no watermark secret.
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
        metadata:
          labels: {app: dipmark-check}
        spec:
          automountServiceAccountToken: false
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, fsGroup: 65534}
          containers:
            - name: check
              image: registry.example.com/dipmark-verifier:0.3.0
              command: [dipmark, check, "http://dipmark:8000"]
              args: [--verifier, "http://dipmark-verifier:8100", --probes, /etc/dipmark-probes]
              env:
                - name: DIPMARK_API_KEY
                  valueFrom:
                    secretKeyRef: {name: dipmark-canary, key: api-key}
                - name: VLLM_API_KEY  # the operator's API key; leave it out if all your clients are tenants
                  valueFrom:
                    secretKeyRef: {name: dipmark-api-key, key: api-key}
              resources:
                requests: {cpu: 250m, memory: 512Mi}
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
              volumeMounts:
                - {name: probes, mountPath: /etc/dipmark-probes, readOnly: true}
          volumes:
            - name: probes
              secret: {secretName: dipmark-probes, optional: true, defaultMode: 288}
