site_name: clipcore
site_description: Gradient clipping that picks its own threshold
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /files/
watch: [README.md, CONTRIBUTING.md, clipcore, backends]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site asks no other host for anything.
  icon:
    logo: material/content-cut
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends]
          options:
            allow_inspection: false # The source is only read, so no framework is needed.
            extensions: [docs/docstrings.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            line_length: 80

nav:
  - Home: index.md
  - Add it to your training:
      - start.md
      - guard.md
      - pytorch.md
      - trainers.md
      - jax.md
      - keras.md
      - tensorflow.md
      - gpu.md
      - optimizers.md
      - distributed.md
      - deepspeed.md
      - recipes.md
      - migration.md
      - support.md
  - My run spiked:
      - spikes.md
      - replay.md
  - Choose a rule:
      - rules.md
      - updates.md
      - combining.md
      - criteria.md
  - Something is wrong:
      - warnings.md
  - Reference:
      - clipcore: reference/clipcore.md
      - clipcore_torch: reference/torch.md
      - clipcore_jax: reference/jax.md
      - clipcore_keras: reference/keras.md
      - clipcore_tensorflow: reference/tensorflow.md
      - reference/commands.md
      - formulas.md
      - logs.md
      - state.md
      - compatibility.md
  - Measurements:
      - study.md
      - performance.md
  - Development:
      - contributing.md
      - architecture.md
