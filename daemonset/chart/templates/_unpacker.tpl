{{/*
The privileged part of fastUnpack, in a container of its own. It has containerd's socket and snapshots, and
no port, cluster key, login or API token. The daemon reaches it through a socket in a folder that they share.
*/}}
{{- define "p2pimg.unpacker" -}}
{{- $containerd := .Values.containerd }}
{{- $paths := include "p2pimg.unpackerPaths" . | fromYaml -}}
- name: unpacker
  image: {{ include "p2pimg.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  terminationMessagePolicy: FallbackToLogsOnError
  {{- /* The first six write other users' files. The last two confine extractors and mark opaque folders. */}}
  {{- $needed := list "CHOWN" "DAC_OVERRIDE" "FOWNER" "FSETID" "MKNOD" "SETFCAP" "SYS_CHROOT" "SYS_ADMIN" }}
  {{- $context := dict "runAsUser" 0 "runAsGroup" 0 "readOnlyRootFilesystem" true
    "capabilities" (dict "drop" (list "ALL") "add" $needed) "seccompProfile" (dict "type" "RuntimeDefault") }}
  {{- $given := pick .Values.securityContext "seLinuxOptions" "appArmorProfile" "seccompProfile" }}
  securityContext: {{- toYaml (mergeOverwrite $context (deepCopy $given)) | nindent 4 }}
  resources: {{- toYaml (.Values.fastUnpack.resources | default dict) | nindent 4 }}
  args:
    - unpacker
    - --unpacker-socket=/run/p2pimg-unpacker/socket
    - {{ printf "--containerd-root=%s" (dir (index $paths "unpacker-snapshots").path) | quote }}
    - {{ printf "--containerd-socket=%s" $containerd.socket | quote }}
    {{- with $containerd.config }}
    - {{ printf "--containerd-config=%s" . | quote }}
    {{- end }}
  volumeMounts:
    - {name: unpacker, mountPath: /run/p2pimg-unpacker}
    {{- range $name, $volume := $paths }}
    - {name: {{ $name }}, mountPath: {{ quote $volume.path }}, readOnly: {{ ne $name "unpacker-snapshots" }}}
    {{- end }}
{{- end }}

{{/* Each is made if it is missing, so that the mirror starts on a node where nothing can be unpacked. */}}
{{- define "p2pimg.unpackerPaths" -}}
{{- $containerd := .Values.containerd }}
{{- $snapshots := printf "%s/io.containerd.snapshotter.v1.overlayfs" ($containerd.root | default "/var/lib/containerd") }}
unpacker-snapshots: {path: {{ clean $snapshots | quote }}, type: DirectoryOrCreate}
unpacker-containerd-socket: {path: {{ dir $containerd.socket | quote }}, type: DirectoryOrCreate}
{{- with $containerd.config }}
unpacker-containerd-config: {path: {{ dir . | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}

{{- define "p2pimg.unpackerVolumes" -}}
- {name: unpacker, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
{{- range $name, $volume := include "p2pimg.unpackerPaths" . | fromYaml }}
- {name: {{ $name }}, hostPath: {{ toJson $volume }}}
{{- end }}
{{- end }}
