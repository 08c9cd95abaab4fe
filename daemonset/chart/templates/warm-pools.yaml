{{- if not (.Values.warmPools).existingConfigMap }}
# Pipelines fill this in. The chart renders no data, so an upgrade leaves their entries alone.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "p2pimg.metadata" (list . "-warm" "node") | nindent 2 }}
{{- end }}
---
# All that a pipeline needs in order to change the warm pools.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "p2pimg.metadata" (list . "-warm-editor" "node") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "p2pimg.warmPools" . | quote }}], verbs: [get, patch, update]}
{{- with (.Values.warmPools).editors }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "p2pimg.metadata" (list $ "-warm-editor" "node") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "p2pimg.name" $ }}-warm-editor}
subjects: {{ toJson . }}
{{- end }}
{{- if (.Values.warmPools).waitService }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "p2pimg.metadata" (list . "-wait" "node") | nindent 2 }}
spec:
  selector:
    {{- include "p2pimg.selector" (list . "node") | nindent 4 }}
  ports:
    - {name: wait, port: {{ .Values.ports.metrics }}, targetPort: metrics}
{{- end }}
