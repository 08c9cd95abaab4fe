{{- if .Values.coordinators.replicas }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "p2pimg.metadata" (list . "-coordinator" "coordinator") | nindent 2 }}
spec:
  replicas: {{ .Values.coordinators.replicas }}
  # Time for nodes to announce to one replica before the next is replaced.
  # The nodes of a large cluster take turns to dial a new coordinator, for up to twice this long, unless it is the only one.
  minReadySeconds: {{ ternary 90 10 (gt (int .Values.coordinators.replicas) 1) }}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "p2pimg.selector" (list . "coordinator") | nindent 6 }}
  template:
    {{- include "p2pimg.pod" (list . "coordinator") | nindent 4 }}
      nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") .Values.coordinators.nodeSelector) }}
      tolerations: {{ toJson .Values.coordinators.tolerations }}
      # Their ports already keep them on different nodes.
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "p2pimg.selector" (list . "coordinator") | nindent 14 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "p2pimg.metadata" (list . "-coordinator" "coordinator") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "p2pimg.selector" (list . "coordinator") | nindent 6 }}
{{- end }}
