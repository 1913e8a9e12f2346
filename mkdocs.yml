site_name: rfork
site_description: A loader for vLLM and SGLang that starts a replica from running replicas

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - concepts.md
  - Guides:
      - guides/one-host.md
      - guides/warm-cluster.md
      - guides/gpu-cluster.md
      - guides/sleeping-pool.md
      - guides/rollout.md
      - guides/sglang-replicas.md
  - Reference:
      - reference/installing.md
      - reference/kubernetes.md
      - reference/platforms.md
      - reference/upgrading.md
      - reference/settings.md
      - reference/troubleshooting.md
      - reference/report.md
      - reference/metrics.md
      - reference/security.md
      - reference/models.md
      - reference/sglang.md
      - reference/identity.md
      - reference/caches.md
      - reference/hub.md
      - reference/warm-seeds.md
      - reference/planner.md
      - reference/sleeping.md
      - reference/updates.md
      - reference/python-api.md
      - reference/transfer-agents.md
      - reference/moving-from-rfork.md
  - benchmarks.md
  - Internals:
      - internals/architecture.md
      - internals/layouts.md
      - internals/identity-rules.md
      - internals/cache-rules.md
      - internals/shared-reading.md
      - internals/update-steps.md
      - internals/protocol.md
      - internals/planner-protocol.md
      - internals/transfer-engines.md
      - internals/testing.md
