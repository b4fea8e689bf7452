site_name: crwn-avalanche
docs_dir: ../docs
site_dir: ../site
use_directory_urls: false  # so that the built pages also open from a disk
theme: {name: readthedocs, navigation_depth: 2}
extra_css: [site.css]

nav:
  - The idea: index.md
  - Jobs: [comparing.md, own-images.md, paper.md, new-method.md]
  - Models: [closed-form.md, networks.md, contexts.md]
  - Data and frameworks: [own-data.md, avalanche.md, lightning.md, devices.md]
  - Reference: [results.md, limits.md, config.md, reference.md, formats.md]
  - The project: [changelog.md, contributing.md]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

hooks: [reference.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            # A base class describes the `**options` of its subclasses, which its own signature lacks.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            extensions: [spelled_out.py]
            heading_level: 3
            show_root_full_path: false
            show_source: false
