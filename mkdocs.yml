site_name: paradev
site_description: Mirror a computation across MPI ranks, with collectives that abort instead of hanging
site_dir: build/site
use_directory_urls: false  # so that the site can be read from the disk
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts come from the network.
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The source is read, and never imported.
            docstring_style: null
            filters: ["!^_", "!^check_read$", "!^checked$"]  # The last two are paradev's own.
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - migrating.md
      - guard.md
      - Communicating:
          - collectives.md
          - pending.md
          - failures.md
      - Surviving failures:
          - recovery.md
          - blocks.md
          - map.md
          - checkpoints.md
          - torch.md
          - frameworks.md
          - testing.md
      - Computing:
          - device.md
          - ops.md
          - autodiff.md
          - functions.md
          - controller.md
          - plugins.md
      - Running jobs:
          - running.md
          - hosts.md
          - slurm.md
          - sites.md
          - configuration.md
          - diagnosis.md
      - Speed:
          - performance.md
          - scaling.md
  - Reference:
      - reference/device.md
      - reference/recovery.md
      - reference/derivatives.md
      - reference/builtin-ops.md
      - reference/ops.md
      - reference/configuration.md
      - reference/errors.md
      - reference/torch.md
      - reference/testing.md
      - reference/guard.md
      - reference/command.md
      - reference/formats.md
      - repository/benchmarks/results.md
  - Internals:
      - architecture.md
      - glossary.md
      - walks.md
      - processes.md
      - protocols.md
      - developing.md
