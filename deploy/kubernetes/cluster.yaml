# For the Dask Kubernetes operator. Push the image of deploy/Dockerfile, and name it here.
# The Secret mmd-scale holds the object store's credentials and PREFECT_API_URL.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: mmd-scale
spec:
  scheduler:
    spec:
      securityContext: { runAsNonRoot: true }
      containers:
        - name: scheduler
          image: mmd-scale:0.1.0
          args: [dask, scheduler]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: mmd-scale
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
        - { name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard }
  worker:
    replicas: 2
    spec:
      securityContext: { runAsNonRoot: true }
      containers:
        - name: worker
          image: mmd-scale:0.1.0
          # The operator adds the scheduler's address. A worker sees the node's cores and memory.
          args:
            - dask
            - worker
            - --name
            - $(DASK_WORKER_NAME)
            - --nthreads
            - "1"
            - --memory-limit
            - 2GiB
            - --no-dashboard
          envFrom: [{ secretRef: { name: mmd-scale } }]
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: mmd-scale
spec:
  cluster: mmd-scale
  minimum: 1
  maximum: 50
