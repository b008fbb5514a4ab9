# A job for the Dask Kubernetes operator. It needs the image from the Dockerfile, your registry in
# place of registry.example below, your bucket in place of my-bucket, and:
#   ./make-certificates tls
#   kubectl create secret generic daskelm-tls --from-file=tls
#   kubectl create secret generic daskelm-s3 --from-env-file=s3.env   # its AWS_* variables
#   kubectl create configmap daskelm-job --from-file=job.yaml
#   kubectl apply -f daskjob.yaml
# The pods meet the "restricted" Pod Security Standard.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: daskelm
spec:
  job:
    spec:
      # OnFailure would repeat a mistake for ever, and the operator would keep the cluster up for it.
      # To resume from the checkpoint, delete the job and apply it again.
      restartPolicy: Never
      automountServiceAccountToken: false # No pod talks to Kubernetes.
      securityContext: &owner
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: job
          image: &image registry.example/daskelm:0.4.0
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          args:
            - daskelm
            - train
            - s3://my-bucket/sales.zarr
            - --config=/etc/daskelm/job/job.yaml
            - --checkpoint=s3://my-bucket/sales.checkpoint
            - --output=s3://my-bucket/sales.elm
          envFrom: &credentials [{ secretRef: { name: daskelm-s3 } }]
          # The operator would set a tcp:// address.
          env: &address [{ name: DASK_SCHEDULER_ADDRESS, value: "tls://daskelm-scheduler:8786" }]
          resources: { requests: { cpu: "1", memory: 2Gi } }
          volumeMounts: &mounts
            - { name: tls, mountPath: /etc/daskelm/tls, readOnly: true }
            - { name: job, mountPath: /etc/daskelm/job, readOnly: true }
      volumes: &volumes
        - { name: tls, secret: { secretName: daskelm-tls, defaultMode: 288 } } # mode 0440
        - { name: job, configMap: { name: daskelm-job } }
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *owner
          containers:
            - name: worker
              image: *image
              securityContext: *unprivileged
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=4
                - --memory-limit=3.5GiB
                - --dashboard-address=127.0.0.1:0
              env: *address
              envFrom: *credentials
              resources:
                requests: { cpu: "4", memory: 4Gi }
                limits: { memory: 4Gi }
              volumeMounts: *mounts
          volumes: *volumes
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *owner
          containers:
            - name: scheduler
              image: *image
              securityContext: *unprivileged
              # The dashboard has no authentication. Reach it with kubectl port-forward.
              args: [dask, scheduler, --protocol=tls, --dashboard-address=127.0.0.1:8787]
              ports: [{ name: tcp-comm, containerPort: 8786, protocol: TCP }]
              readinessProbe: { tcpSocket: { port: tcp-comm }, periodSeconds: 10 }
              resources: { requests: { cpu: "1", memory: 2Gi } }
              volumeMounts: *mounts
          volumes: *volumes
        service:
          type: ClusterIP # not reachable from outside the cluster
          selector:
            dask.org/cluster-name: daskelm
            dask.org/component: scheduler
          ports: [{ name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }]
