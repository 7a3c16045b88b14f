repo:
  namespace: btl_verbs
  api: v2.0
