site_name: mmd_scale
use_directory_urls: false
strict: true
hooks: [docs/site/hooks.py]
exclude_docs: "*.py"
extra_css: [site/style.css]
theme:
  name: readthedocs
  highlightjs: false  # it would come from another host
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
  - Fit a model:
      - regression.md
      - decisions.md
      - intervals.md
      - multilevel.md
      - responses.md
      - own_model.md
      - models.md
      - posteriors.md
  - Work at scale:
      - input.md
      - groups.md
      - monitoring.md
      - sweeps.md
      - deployment.md
  - Look up:
      - choosing.md
      - notes.md
      - trust.md
      - performance.md
      - interface.md
      - reference.md
      - architecture.md
      - CHANGELOG.md
markdown_extensions:
  - tables
  - toc
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true, pygments_lang_class: true }
  - pymdownx.arithmatex: { generic: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            heading_level: 3
            filters: ["!^_", "!^of$", "!^needs_start$"]
