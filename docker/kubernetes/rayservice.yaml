# Two to eight replicas of one GPU each, for the KubeRay operator. The image needs the cluster extra:
#   docker build --build-arg EXTRAS=cluster -t formwork:cluster .
# Clients and Prometheus use the Service formwork-serve-svc, port 8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: formwork
spec:
  # The args are the flags of `formwork cluster`. FORMWORK_* variables work too, if every pod has them:
  # Ray may build the application on any node.
  serveConfigV2: |
    applications:
      - name: formwork
        import_path: formwork.cluster:build
        args:
          model: ibm-granite/granite-4.0-350m
          replicas: 2
          max_replicas: 8
          cpus_per_replica: 4
          gpus_per_replica: 1
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: head
              image: formwork:cluster
              env: &environment
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - name: FORMWORK_API_KEY
                  valueFrom:
                    secretKeyRef: {name: formwork, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            terminationGracePeriodSeconds: 45
            containers:
              - name: worker
                image: formwork:cluster
                env: *environment
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
