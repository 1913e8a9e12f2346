# Renders the same every time, and holds no secret: for Argo CD and `helm template`.
existingSecret: rfork-secrets
huggingFace:
  existingSecret: hugging-face
