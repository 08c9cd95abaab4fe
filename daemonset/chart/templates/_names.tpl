{{- define "p2pimg.name" -}}
{{- if contains "p2pimg" .Release.Name }}{{ .Release.Name | trunc 45 | trimSuffix "-" }}
{{- else }}{{ .Release.Name | trunc 38 | trimSuffix "-" }}-p2pimg{{ end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "p2pimg.selector" -}}
app.kubernetes.io/name: p2pimg
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ SUFFIX COMPONENT). */}}
{{- define "p2pimg.metadata" -}}
name: {{ include "p2pimg.name" (first .) }}{{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "p2pimg.selector" . | nindent 2 }}
{{- end }}

{{- define "p2pimg.image" -}}
{{- $repository := required "set image.repository to where you pushed the p2pimg image" .Values.image.repository }}
{{- if .Values.image.digest }}{{ $repository }}@{{ .Values.image.digest }}
{{- else }}{{ $repository }}:{{ include "p2pimg.text" (.Values.image.tag | default .Chart.AppVersion) }}{{ end }}
{{- end }}

{{/* A value as an environment variable holds it. toString would write a large number as 1e+06. */}}
{{- define "p2pimg.text" -}}
{{- if kindIs "slice" . }}{{ range $index, $item := . }}{{ if $index }},{{ end }}{{ include "p2pimg.text" $item }}{{ end }}
{{- else if kindIs "string" . }}{{ . }}
{{- else }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "p2pimg.secret" -}}
{{ .Values.clusterKey.existingSecret | default (printf "%s-key" (include "p2pimg.name" .)) }}
{{- end }}

{{- define "p2pimg.warmPools" -}}
{{ (.Values.warmPools).existingConfigMap | default (printf "%s-warm" (include "p2pimg.name" .)) }}
{{- end }}

{{- define "p2pimg.peerName" -}}
{{ include "p2pimg.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "p2pimg.peerPort" -}}
{{ (.Values.coordinators.replicas | empty | ternary .Values.ports .Values.coordinators.ports).peer }}
{{- end }}

{{- define "p2pimg.exposesMetrics" -}}
{{ if or .Values.monitoring.exposeMetrics .Values.monitoring.podMonitor (.Values.warmPools).waitService }}true{{ end }}
{{- end }}
