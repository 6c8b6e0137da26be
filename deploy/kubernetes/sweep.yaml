# A restarted Job resumes the store.
apiVersion: batch/v1
kind: Job
metadata:
  name: mmd-scale-sweep
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: { runAsNonRoot: true }
      containers:
        - name: sweep
          image: mmd-scale:0.1.0
          args:
            - mmd-scale
            - sweep
            - s3://your-bucket/sweep.toml
            - --out=s3://your-bucket/sweep.zarr
            - --scheduler=tcp://mmd-scale-scheduler:8786
          env:  # the scheduler and the first worker may still be pulling the image
            - { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s }
          envFrom: [{ secretRef: { name: mmd-scale } }]
