# A standing Dask cluster, and the volume that it shares with jobs. Push the image to your
# registry, and name it in place of registry.example/distcal here and in job.yaml.
#
#   kubectl apply -f deploy/kubernetes/cluster.yaml
#   kubectl scale deployment/distcal-worker --replicas 16

apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distcal-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# Whoever reaches a Dask port can run code, so only distcal's own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distcal
spec:
  podSelector:
    matchLabels: {app: distcal}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: distcal}
---
apiVersion: v1
kind: Service
metadata:
  name: distcal-scheduler
spec:
  selector: {app: distcal, role: scheduler}
  ports:
    - port: 8786
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: distcal-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate} # Two schedulers behind one service would split the workers.
  selector:
    matchLabels: {app: distcal, role: scheduler}
  template:
    metadata:
      labels: {app: distcal, role: scheduler}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: registry.example/distcal
          command: [dask, scheduler, --port, "8786", --no-dashboard]
          ports:
            - containerPort: 8786
          readinessProbe:
            httpGet: {path: /health, port: 8787}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: distcal-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: distcal, role: worker}
  template:
    metadata:
      labels: {app: distcal, role: worker}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: registry.example/distcal
          command:
            [dask, worker, "tcp://distcal-scheduler:8786", --nthreads, "1", --memory-limit, 3GB, --no-dashboard]
          resources:
            requests: {cpu: "1", memory: 3500Mi}
            limits: {memory: 3500Mi} # Over Dask's limit, so that Dask acts before the kernel.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: spill, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: distcal-data}
        - name: spill
          emptyDir: {}
