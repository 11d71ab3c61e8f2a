site_name: clipcore
site_description: Gradient clipping that picks its own threshold
docs_dir: build/pages # docs/site/build.py fills it, and runs Zensical.
site_dir: build/site

theme:
  font: false # The site asks no other host for anything.
  icon:
    logo: lucide/scissors
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
extra_css: [docs/site/site.css]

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
            extensions: [docs/site/docstrings.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            line_length: 80

nav:
  - Home: README.md
  - Use it: [docs/guard.md, docs/run.md, docs/report.md, docs/replay.md]
  - Your set-up:
      - docs/pytorch.md
      - docs/trainers.md
      - docs/jax.md
      - docs/keras.md
      - docs/distributed.md
      - docs/recipes.md
      - docs/migration.md
  - Look up: [docs/rules.md, docs/criteria.md, docs/state.md, docs/reference.md]
  - Judge it: [docs/evidence.md, docs/performance.md]
  - Work on it: [CONTRIBUTING.md, docs/architecture.md]
