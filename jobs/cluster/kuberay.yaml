# One extraction on a Ray cluster that KubeRay makes for it, and removes afterwards. It needs KubeRay 1.6 or later.
# It needs no volume: the videos and the store are in a bucket, and the weights in the image.
# Name your build of the Dockerfile and your bucket, and make the token and the bucket's credentials:
#   kubectl create secret generic framebank-ray --from-literal=auth_token="$(openssl rand -hex 32)"
#   kubectl create secret generic framebank-bucket --from-env-file=bucket.env
# bucket.env sets AWS_REGION, and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY unless the pods have a role of their own.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: framebank
spec:
  entrypoint: >-
    framebank extract s3://my-bucket/videos --store s3://my-bucket/store
    --model clip-vit-b32 --device cuda --ray auto
  # Exit status 3 means that the job finished and some files failed; a retry reads only those again.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image framebank:0.3.0
  rayClusterSpec:
    # The Ray in the image. KubeRay refuses authOptions without it.
    rayVersion: 2.61.0
    # KubeRay gives the token to every container, and sends it itself when it asks for the job's status.
    authOptions: {mode: token, secretName: framebank-ray}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: *image
              envFrom: &credentials
                - secretRef: {name: framebank-bucket}
              resources:
                # The driver merges shards by way of its cache, which takes up to FRAMEBANK_CACHE_GB (20).
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
    workerGroupSpecs:
      # The cluster starts with `replicas` workers, and grows up to `maxReplicas` while videos wait.
      # KubeRay ignores changes to a RayJob that is running; change `maxReplicas` in its RayCluster instead.
      - groupName: gpu
        replicas: 4
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                # KubeRay sizes a node by its limits, not by its requests.
                resources:
                  limits: {cpu: "16", memory: 48Gi, nvidia.com/gpu: "1"}
