defaults:
  - default

app_name: hvx
template: |
  Segment and track every person in a video: a mask per frame, with a persistent id.

  Track people
    hvx input=clip.mp4                       writes outputs/clip/overlay.mp4, which shows the ids
    hvx input=clip.mp4 start=1:30 end=2:00   process a time range
    hvx input=videos/ output=out             every video in a directory; run it again to resume
    hvx input=/dev/video0                    record a camera, or a stream's URL, until Ctrl-C

    preset=   fast, balanced (the default), best or paper
    device=   auto (the default), cpu, cuda, cuda:1 or mps

  Pass the result, outputs/clip, as input= to any of the following. Tracking is not repeated.

  Replace the background, or export cutouts
    export=composite background=beach.jpg    or a color, a video, or blur
    export=alpha people=3                    person 3 with an alpha channel, for a video editor
    Also: alpha_each, alpha_webm, alpha_png, matte. choke= and feather= adjust the edge, in pixels.

  Hide bystanders
    export=people                            a contact sheet with each id
    export=hide "keep=[1,4]"                 blur all other ids; or hide=pixelate, hide=fill
    export=hide hide_region=head             only their heads

  Export a table or annotations
    export=tracks                            a CSV with a row per person per frame
    "export=[frames,coco_train]"             images and annotations for training
    Also: davis, mots, mot, coco, ytvis, cvat, cvat_masks, crops, volume.

  Correct masks
    prompts=corrections.json                 clicks, merges and splits; revision=0 undoes them
    export=review                            a static page that creates that file
    python -m hvx.review outputs/clip        a local server that applies each correction

  List every key and its value with hvx --cfg job. docs/usage.md describes them.
  Other commands, each with --help: python -m hvx.status (corpus progress), hvx.fetch, hvx.eval.
