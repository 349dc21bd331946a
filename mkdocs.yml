site_name: xrayfuse
use_directory_urls: false  # So that the site also opens from disk.
docs_dir: build/manual  # Written by scripts/stage_manual.py.
extra_css: [site.css]

theme:
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How to:
      - how-to/nih-and-chexpert.md
      - how-to/second-hospital.md
      - how-to/no-labels.md
      - how-to/encoders.md
      - how-to/fine-tuning.md
      - how-to/slurm.md
      - how-to/paper.md
      - how-to/deployment.md
  - Guide:
      - data.md
      - images.md
      - tasks.md
      - Hospitals and subgroups: studies.md
      - recipes.md
      - training.md
      - finetuning.md
      - reuse.md
      - encoders.md
      - features.md
      - report.md
      - lungs-and-explanations.md
      - python.md
      - app.md
      - plugins.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/parts.md
      - formats.md
  - Measurements:
      - benchmarks.md
      - papers.md
  - Model cards:
      - cards/framer-card.md
      - cards/lungs-card.md
      - cards/view-classifier-card.md
  - Project:
      - changelog.md
      - architecture.md
      - Licence: licence.md
