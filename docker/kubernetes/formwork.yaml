# One server on one GPU. Push the image to your registry and name it below, then:
#   kubectl create secret generic formwork --from-literal=api-key=KEY
#   kubectl apply -f docker/kubernetes/formwork.yaml
# For the CPU image, drop the nvidia.com/gpu limit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: formwork
spec:
  replicas: 1
  # The GPU and the volume belong to one pod at a time.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: formwork
  template:
    metadata:
      labels:
        app.kubernetes.io/name: formwork
        # The alerts select job="formwork". The usual scrape of annotated pods copies their labels.
        job: formwork
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Otherwise the Service below sets FORMWORK_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the preStop pause and FORMWORK_SHUTDOWN_SECONDS together.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: formwork
          image: formwork:cuda
          env:
            - name: FORMWORK_MODEL
              value: ibm-granite/granite-4.0-350m
            - name: FORMWORK_API_KEY
              valueFrom:
                secretKeyRef:
                  name: formwork
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            limits:
              memory: 8Gi
              nvidia.com/gpu: 1
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Lets the Service stop sending requests before SIGTERM stops admission.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: formwork-cache
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: formwork-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: formwork
spec:
  selector:
    app.kubernetes.io/name: formwork
  ports:
    - name: http
      port: 8000
      targetPort: http
