site_name: jaxbart
site_description: BART and the Transformer in JAX and Flax
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]
hooks: [docs/hooks.py]
exclude_docs: '/*.py'
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false, warn_missing_params: false }
            docstring_section_style: list
            extensions: [docs/docstrings.py]
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - tour.md
  - Run a model: [usage.md, tasks.md, documents.md, chat.md, decoding.md, structured.md, speech.md, serving.md]
  - Load your own: [families.md, checkpoints.md, tokenizers.md]
  - Train one: [training.md, post-training.md, experiments.md]
  - Write JAX with it: [blocks.md, from-flax.md]
  - Make it fast: [performance.md, bench.md, kernels.md, accelerators.md]
  - Reference:
      - api.md
      - reference/jaxbart.md
      - reference/results.md
      - reference/nn.md
      - reference/functional.md
      - reference/decoding.md
      - reference/training.md
      - formats.md
      - changelog.md
  - Change it: [architecture.md, development.md]
