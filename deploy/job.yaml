# One sandbox in one pod. Set the image, the digest and the command; docs/containers.md explains the rest.
apiVersion: batch/v1
kind: Job
metadata:
  name: nemogate
spec:
  # An agent that has failed halfway may have acted already.
  backoffLimit: 0
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nemogate
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Kubernetes unmasks /proc only for a pod in a user namespace.
      hostUsers: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
      containers:
        - name: sandbox
          image: registry.example/nemogate:0.1.0
          # Standard output is the audit log, and standard error is the command's output.
          command: [nemogate-job]
          args:
            - --blueprint=default
            # `nemogate blueprint list` prints the digest. With any other, the command does not start.
            - --digest=sha256:0000000000000000000000000000000000000000000000000000000000000000
            - --timeout=1h
            - --fail-on-block
            - --
            - sh
            - -c
            - echo hello from the sandbox
          workingDir: /workspace
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            procMount: Unmasked
            appArmorProfile:
              type: Unconfined
            seccompProfile:
              type: Localhost
              # deploy/seccomp.json, under /var/lib/kubelet/seccomp on each node.
              localhostProfile: nemogate/seccomp.json
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 4Gi, ephemeral-storage: 16Gi }
          volumeMounts:
            - { name: workspace, mountPath: /workspace }
            - { name: home, mountPath: /home/user }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: workspace, emptyDir: {} }
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
