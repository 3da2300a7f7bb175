# NOT YET RUN: this manifest has never been applied to a cluster. docs/serving.md explains it.
#
#   docker build -t REGISTRY/triton-npu . && docker push REGISTRY/triton-npu
#   kubectl create secret generic triton-npu --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-npu
spec:
  replicas: 1
  # A new pod can start only once the old one has given up its NPU, unless the cluster has a spare one.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: triton-npu
  template:
    metadata:
      labels:
        app: triton-npu
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9000"
        prometheus.io/path: /metrics
    spec:
      # More than the preStop pause, --drain-seconds, and the 3 s that Triton gets after those.
      terminationGracePeriodSeconds: 75
      containers:
        - name: server
          image: REGISTRY/triton-npu
          # Triton's own ports stay on loopback, so only the gateway can be reached.
          args:
            - serve
            - Qwen/Qwen3-0.6B
            - --openai-host=0.0.0.0
            - --openai-port=9000
            - --on-engine-failure=exit
            - --drain-seconds=60
          env:
            - name: TRITON_NPU_API_KEY
              valueFrom:
                secretKeyRef:
                  name: triton-npu
                  key: api-key
            - name: HF_HOME
              value: /models
            - name: TRITON_NPU_CACHE_DIR
              value: /models/triton-npu
          ports:
            - name: gateway
              containerPort: 9000
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              # The name depends on the chip, and on the cluster's Ascend device plugin.
              huawei.com/Ascend910: 1
          # Up to 30 minutes for the download and the load.
          startupProbe:
            httpGet: {path: /health, port: gateway}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: gateway}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: gateway}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              # The Service goes on sending new requests for a moment after a pod begins to stop.
              exec:
                command: [sleep, "5"]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
      volumes:
        # Every request and response passes through /dev/shm, which has only 64 MB by default.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        # With a PersistentVolumeClaim here, a new pod need not download the model again.
        - name: models
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-npu
spec:
  selector:
    app: triton-npu
  ports:
    - {name: gateway, port: 80, targetPort: gateway}
