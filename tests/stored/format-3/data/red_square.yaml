main_prompt: a square
tags:
  - tag: red
    weight: 4
  - tag: large
    weight: 2
  - tag: white background
    weight: 1
  - tag: wide picture
    weight: 0.3
