site_name: lightning-ctc
site_description: Domain adaptation for PyTorch Lightning that allows for a change in class balance
use_directory_urls: false # So that site/index.html opens from the disk.
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [tables.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Start:
      - Home: index.md
      - tutorial.md
  - Your question:
      - finetune.md
      - losses.md
      - distributed.md
      - trained.md
      - labels.md
      - compare.md
  - More:
      - Several domains: domains.md
      - Other tasks: tasks.md
      - images.md
      - models.md
      - troubleshooting.md
  - Reference:
      - results.md
      - methods.md
      - api.md
      - reference.md
      - architecture.md
