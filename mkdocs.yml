site_name: metagrad-optax
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [.ci/fence_examples.py]
            show_root_heading: true
            show_source: false
            inherited_members: true
nav:
  - index.md
  - choosing.md
  - Use:
      - pipelines.md
      - streams.md
      - panels.md
      - sparse.md
      - networks.md
      - estimators.md
      - river.md
      - horizons.md
      - forecasts.md
  - Algorithms:
      - metagrad.md
      - tuner.md
      - algorithms.md
  - Measurements:
      - benchmarks.md
      - estimator-benchmarks.md
      - network-benchmarks.md
      - data.md
      - peers.md
  - api.md
  - contributing.md
