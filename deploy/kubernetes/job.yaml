# Runs /data/job.toml on the cluster of cluster.yaml. It may be for any command, such as weights.
#
#   kubectl create -f deploy/kubernetes/job.yaml
#   kubectl logs --follow job/distcal-run
#   kubectl delete job/distcal-run

apiVersion: batch/v1
kind: Job
metadata:
  name: distcal-run
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # Running again cannot mend these. It can mend a lost cluster (5) or an eviction.
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2, 3, 4]}
  template:
    metadata:
      labels: {app: distcal, role: job}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: job
          image: registry.example/distcal
          command: [distcal, job, /data/job.toml, --scheduler, "tcp://distcal-scheduler:8786"]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: distcal-data}
