# One extraction on a Ray cluster that KubeRay makes for it, and removes afterwards. Before applying it:
# name your build of the Dockerfile, provide the ReadWriteMany claim `framebank-data`, and make the token:
#   kubectl create secret generic framebank-ray --from-literal=token="$(openssl rand -hex 32)"
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: framebank
spec:
  entrypoint: framebank extract /data/videos --store /data/store --model clip-vit-b32 --device cuda --ray auto
  # Exit status 3 means that the job finished and some files failed; a retry reads only those again.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image framebank:0.1.0
          env: &env
            - name: HF_HOME
              value: /data/huggingface
            - name: TORCH_HOME
              value: /data/torch
            - name: RAY_AUTH_MODE
              value: token
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: framebank-ray, key: token}
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: *image
              env: *env
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: framebank-data}
    workerGroupSpecs:
      # Change `replicas` while the job runs, and its workers follow.
      - groupName: gpu
        replicas: 4
        minReplicas: 0
        maxReplicas: 64
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                # KubeRay sizes a node by its limits, not by its requests.
                resources:
                  limits: {cpu: "16", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
