main_prompt: a drawing
