# A job on two nodes. For another size, change completions, parallelism and --nnodes together.
# Kubernetes gives each pod its JOB_COMPLETION_INDEX, which mylaunch takes as the node rank.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives the first pod the name train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 150  # more than launch.grace, so that the script can save
      containers:
        - name: train
          image: your-image  # with mylaunch, a C++ compiler, the config and the script
          command: [mylaunch]
          args:
            - --config=configs/z3_compile.yaml
            - --nnodes=2
            - --rdzv-endpoint=train-0.train:29500
            - train.py
            - --output=/checkpoints/train
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: shared-memory  # a container's own 64 MB are too few for NCCL and DataLoaders
          emptyDir: {medium: Memory}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}  # yours, ReadWriteMany
