# `make docs` copies the pages to build/pages first, so that their links to the rest of the tree hold.
site_name: torchdrop
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  anchors: warn
  omitted_files: warn
not_in_nav: /docs/methods/
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts/docstrings.py]
            docstring_options: {warnings: false}
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: README.md
  - Start:
      - docs/install.md
      - docs/tutorials/spreadsheet.md
      - docs/tutorials/own-model.md
      - docs/concepts.md
  - Making and using a model:
      - docs/fit.md
      - docs/python.md
      - docs/predict.md
      - docs/evaluate.md
      - docs/review.md
      - docs/export.md
      - docs/compare.md
      - docs/command-line.md
      - docs/data.md
      - docs/tokens.md
      - docs/images.md
      - docs/translation.md
      - docs/probe.md
      - docs/presets.md
      - docs/run-folder.md
      - docs/report.md
  - Library:
      - docs/library.md
      - docs/training-loops.md
      - docs/own-models.md
      - docs/models.md
      - docs/extending.md
      - docs/reference.md
  - Measurements:
      - docs/evidence.md
      - docs/statistics.md
      - docs/performance.md
      - benchmarks/few_labels/README.md
      - benchmarks/in_use/README.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
