# One server with a password and a volume. docs/deployment.md says how to make its secret.
apiVersion: v1
kind: Service
metadata:
  name: thermocline
  labels: {app.kubernetes.io/name: thermocline}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: thermocline}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
    - {name: http, port: 9379, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: thermocline
spec:
  serviceName: thermocline
  # Each pod would be a server with data of its own, behind one name.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: thermocline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: thermocline}
    spec:
      # Stopping waits for replicas, and takes a last checkpoint.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        # Otherwise every start would walk all the files.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: thermocline
          # Put in the name under which you have pushed the image.
          image: registry.example/thermocline:latest
          args:
            - --include /run/secrets/thermocline/secrets.conf
            - --maxmemory 1gb
            - --http-port 9379
            - --http-bind * -::*
          ports:
            - {name: redis, containerPort: 6379}
            - {name: http, containerPort: 9379}
          # /health fails during a recovery, an import, a first copy or a slow script. Such a pod should
          # get no clients, but a restart would only start that work again.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          # The status page answers from the first moment, as long as the process does.
          livenessProbe:
            httpGet: {path: /, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # What maxmemory leaves of this is the page cache, which speeds up cold reads.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: secrets, mountPath: /run/secrets/thermocline, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: secrets, secret: {secretName: thermocline}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
