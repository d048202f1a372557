# 4 ranks in each of 2 pods. Name an image that has Colligo and the program, and then:
#   kubectl create secret generic hello --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f kubernetes.yaml
# The headless service gives the pods their names: hello-0.hello and hello-1.hello.
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: hello
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hello
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0 # The launchers fail together, so one new pod would find no job to join.
  template:
    spec:
      subdomain: hello
      restartPolicy: Never
      containers:
        - name: hello
          image: my-image
          command: [colligo, run]
          args:
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master=hello-0.hello
            - --nproc-per-node=4
            - ./hello
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: COLLIGO_TOKEN
              valueFrom:
                secretKeyRef: {name: hello, key: token}
          resources:
            limits: {cpu: 4, memory: 1Gi}
