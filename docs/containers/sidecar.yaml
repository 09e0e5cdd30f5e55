# talos beside a gateway. docs/containers.md says how to make the Secrets and the ConfigMap.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: talos-ledger
spec:
  accessModes: [ReadWriteOnce] # a disk, not a network file system
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  replicas: 1
  strategy: {type: Recreate} # one server for one ledger
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      labels: {app: agent}
    spec:
      hostUsers: false # which procMount: Unmasked requires
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # longer than --drain
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch # or each start opens the ledger's files to the group
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Makes the ledger once, and puts links to the ConfigMap in place of the starter's files.
        - name: init
          image: talos
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              test -d "$TALOS_STATE/config" || talos init
              cd "$TALOS_STATE"
              mkdir -p config
              rm -f keys/*
              ln -sf config/policy.toml config/trust.json .
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ledger, mountPath: /var/lib/talos}
      containers:
        - name: talos
          image: talos
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              rm -f /run/talos/talos.sock # a killed server's would pass the probe
              talos policy export >/run/talos/export.new
              mv /run/talos/export.new /run/talos/export.json
              exec talos serve --socket /run/talos/talos.sock --caller 1001=acme
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            procMount: Unmasked
            seccompProfile: {type: Localhost, localhostProfile: talos.json}
            appArmorProfile: {type: Unconfined}
          readinessProbe:
            exec:
              command: [test, -S, /run/talos/talos.sock]
          resources:
            limits: {memory: 4Gi} # for the server and all its workers together
          volumeMounts:
            - {name: ledger, mountPath: /var/lib/talos}
            # These lie inside the state folder, which no grant can show.
            - {name: keys, mountPath: /var/lib/talos/state/keys, readOnly: true}
            - {name: config, mountPath: /var/lib/talos/state/config, readOnly: true}
            - {name: socket, mountPath: /run/talos}
            - {name: work, mountPath: /work}
        - name: gateway # yours goes here
          image: talos
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          env:
            - {name: TALOS_STATE, value: /run/gateway}
          securityContext:
            runAsUser: 1001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: issuer, mountPath: /run/gateway/keys, readOnly: true}
            - {name: socket, mountPath: /run/talos, readOnly: true} # it can connect, but not replace the socket
            - {name: work, mountPath: /work}
      volumes:
        - {name: ledger, persistentVolumeClaim: {claimName: talos-ledger}}
        - {name: keys, secret: {secretName: talos-keys, defaultMode: 0440}}
        - {name: issuer, secret: {secretName: talos-issuer, defaultMode: 0440}}
        - {name: config, configMap: {name: talos-config}}
        - {name: socket, emptyDir: {}}
        - {name: work, emptyDir: {}}
