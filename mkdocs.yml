site_name: paddle_tp
site_dir: build/site
theme:
  name: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_options:
              warn_unknown_params: false
            filters: ["!^_", "!^(extra_repr|takes_token_slices)$"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - install.md
  - cli.md
  - The fused head:
      - head.md
      - recipes.md
      - sparse.md
      - export.md
  - Existing models:
      - patch.md
      - models.md
      - paddlenlp.md
      - parallelize.md
      - pretrained.md
  - Parallelism:
      - distributed.md
      - layers.md
      - grids.md
      - layouts.md
      - autograd.md
      - pipeline.md
      - checkpoints.md
  - Inside:
      - architecture.md
      - overrides.md
      - cpu.md
      - cuda.md
      - benchmarks.md
  - API reference:
      - reference/index.md
      - reference/nn.md
      - reference/ops.md
      - reference/comm.md
      - reference/pipeline.md
      - reference/plan.md
