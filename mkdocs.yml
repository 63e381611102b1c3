site_name: Treadle
site_description: A PyTorch training loop that is exact and hard to kill
use_directory_urls: false
extra_css: [wide.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {returns_multiple_items: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - Overview: index.md
  - tutorial.md
  - recipes.md
  - Guides:
      - guides/fine-tuning.md
      - guides/language-models.md
      - guides/second-models.md
      - guides/contrastive.md
      - guides/gans.md
      - guides/operators.md
      - guides/validation.md
      - guides/experiments.md
      - troubleshooting.md
      - guides/clusters.md
      - guides/large-models.md
      - guides/speed.md
      - guides/migrating.md
  - Reference:
      - reference/api.md
      - reference/config.md
      - reference/trainer.md
      - reference/data.md
      - reference/optimisers.md
      - reference/weights.md
      - reference/checkpoints.md
      - reference/format.md
      - reference/ranks.md
      - reference/accelerators.md
      - reference/performance.md
  - architecture.md
